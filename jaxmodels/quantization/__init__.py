"""Weights that are stored in fewer bits.

`scheme` says what codes mean. `tensor` holds them on the host and `format` on the devices, where
`shards` cuts them up. `rounding` makes them from plain weights, and `quantize` picks those weights.
"""
