"""Holding users' classes to the contracts that can't be read off a class.

Caches, padding and packing rely on declared state being all that mixes tokens. Uneven meshes rely
on nothing depending on how far an axis is padded. Generation and the loss rely on a call computing
only what its parts do. `probe.py` finds out which of these a model keeps, and `refusals.py` refuses
the uses in which it would be wrong. The built-in families are tested instead, and never probed.
"""
