"""BERT's checkpoint names, which its relatives partly share."""

from jaxmodels.modeling.names import CheckpointNames

ENCODER_RENAMES = {
    r"\blayers\.": "encoder.layer.",
    r"attn\.q_proj": "self.query",
    r"attn\.k_proj": "self.key",
    r"attn\.v_proj": "self.value",
    r"attn\.o_proj": "output.dense",
    r"mlp\.up_proj": "intermediate.dense",
    r"mlp\.down_proj": "output.dense",
    r"(attention|\d)\.norm": r"\1.output.LayerNorm",
    r"\bpooler\.": "pooler.dense.",
    r"\.norm\.": ".LayerNorm.",
}
_HEAD_RENAMES = {
    r"^predictions\.(dense|norm)": r"predictions.transform.\1",
    r"^(predictions|seq_relationship)": r"cls.\1",
}

NAMES = CheckpointNames(
    prefix="bert.",
    embedding="embeddings.word_embeddings.weight",
    head="cls.predictions.decoder.weight",
    leftovers=r"embeddings\.(position_ids|token_type_ids)$",
    renames=_HEAD_RENAMES | ENCODER_RENAMES,
    old_spellings={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    fresh={"head": r"^(classifier|qa_outputs|predictions|seq_relationship)|pooler"},
    twins={"cls.predictions.bias": "cls.predictions.decoder.bias"},
)
