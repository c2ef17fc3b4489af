"""From rows as people write them to batches of token ids.

The stages, in order:

1. `rows.Rows` reads *rows*, which are dicts, from Python objects or from `files`.
2. An `examples.ExampleMaker` tokenizes each row into *examples*, which are unpadded arrays.
   `row_formats` says which keys it needs.
3. `token_file.TokenFile` keeps the examples on disk.
4. `dataset.Dataset` deals them into *batches*, with `padding` or `packing`.
"""
