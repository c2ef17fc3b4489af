"""Llama's checkpoint names."""

from jaxmodels.models.names import CheckpointNames

NAMES = CheckpointNames(
    leftovers=r"(rotary_emb\.inv_freq|position_ids|attn\.bias|attn\.masked_bias)$",
)
