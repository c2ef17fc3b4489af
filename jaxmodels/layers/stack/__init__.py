"""Running a model's blocks.

A `BlockStack` is the one call that every model makes. There are three ways to store and run one:

- `BlockList` calls its blocks one after another. Every stack starts as one.
- `ScannedBlocks` stacks the weights of like blocks and loops over them, for `scan_layers`.
- `PipelinedBlocks` divides the blocks among the stages of a mesh with `pp`.

All three run a block through `call.py`, which hands it its state and collects what it returns.
Read `base.py`, `block_list.py` and `call.py` first. They use these words:

    layer          a position in the model, numbered from 0
    block          the module at a layer
    like blocks    blocks with the same modules and settings, which differ only in their weights
    stored block   a module as the stack keeps it: one block, or like blocks with stacked weights
    entry          the arrays that a cache holds for one declared state (see `layers/state`)
    record         what a caller may ask to see of a layer: its input, router logits and attention
"""
