"""Llama's checkpoint names."""

from jaxmodels.models.names import CheckpointNames

NAMES = CheckpointNames(
    prefix="model.",
    table="embed_tokens.weight",
    head="lm_head.weight",
    leftovers=r"(rotary_emb\.inv_freq|position_ids|attn\.bias|attn\.masked_bias)$",
)
