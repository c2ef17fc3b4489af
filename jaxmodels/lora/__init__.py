"""LoRA.

`layer` has the layers, and `adapt` puts them into a model or merges them in. `switching` serves
several adapters in one batch. `merging` and `replacing` help `checkpoints/peft.py` to read one.
"""
