"""Named axes, meshes, and how parameters are padded and placed to fit them.

- `axes`: what an axis means, and the `Rules` that put each meaning on a mesh axis.
- `layout`: a mesh and its rules together. Layers ask it every question about devices.
- `parameters`: declaring a parameter by its axes, and finding parameters in a model.
- `tensors`: moving between those parameters and the plain tensors of files.
- `stacking`, `fsdp` and `tokens`: stacks of like modules, split weights, and split sequences.
- `all_reduces`: what a traced function has to sum across devices.
"""
