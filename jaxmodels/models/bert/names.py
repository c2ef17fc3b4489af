"""BERT's checkpoint names, which its relatives partly share."""

from dataclasses import dataclass, replace

from jaxmodels.modeling.config import Config, Shapes
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.models.bert.config import PostNormConfig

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


@dataclass(frozen=True, kw_only=True)
class NamesWithPooler(CheckpointNames):
    def config_for(self, config: Config, shapes: Shapes) -> Config:
        """No config.json says whether the bare model has a pooler."""
        assert isinstance(config, PostNormConfig)
        return replace(config, add_pooling_layer=any("pooler.dense." in name for name in shapes))


NAMES = NamesWithPooler(
    prefix="bert.",
    embedding="embeddings.word_embeddings.weight",
    head="cls.predictions.decoder.weight",
    leftovers=r"embeddings\.(position_ids|token_type_ids)$",
    renames=_HEAD_RENAMES | ENCODER_RENAMES,
    old_spellings={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    fresh={"head": r"^(classifier|qa_outputs|predictions|seq_relationship)|pooler"},
    twins={"cls.predictions.bias": "cls.predictions.decoder.bias"},
)
