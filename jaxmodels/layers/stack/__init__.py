"""Running a model's blocks.

A `BlockStack` is the one call that every model makes. There are three ways to store and run one:

- `BlockList` calls its blocks one after another. Every stack starts as one.
- `ScannedBlocks` stores like blocks as one, and loops over them, for `scan_layers`.
- `PipelinedBlocks` shares the blocks out among the stages of a mesh with `pp`.

All three run a block through `call.py`, which hands it its state and rematerializes it.
"""
