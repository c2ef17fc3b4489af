"""GPT-J's checkpoints, in three layouts.

transformers' is the plain one. finetuneanon's fork stores GPT-J as GPT-Neo. MAGMA takes that
model and wraps sublayers in adapters, so that a sublayer's names depend on its adapter's type.
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace

from jaxmodels.errors import Json
from jaxmodels.modeling.config import Config, Shapes
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.gptj.finetuneanon import check_finetuneanon_config
from jaxmodels.models.gptj.tensor_shapes import (
    Adapters,
    is_neo,
    require_among,
    stored_adapters,
    stored_sizes,
    wrapped_adapters,
    wrapping,
)

_IN_ALL_LAYOUTS = {
    r"^model\.": "transformer.",
    r"\bembed_tokens\.": "wte.",
    r"\blayers\.": "h.",
    r"^(transformer\.)?norm\.": r"\1ln_f.",
    r"^lm_head_bias": "lm_head.bias",
    r"\.o_proj\.": ".out_proj.",
}
_BUFFERS = r"\.(attn|attention)\.(bias|masked_bias|scale_attn|sin|cos|embed_positions)$"
_ALIASES = r"^(word_embedding\.weight$|transformer\.\d)"  # MAGMA's, for what it holds under `lm`


@dataclass(frozen=True, kw_only=True)
class GPTJNames(CheckpointNames):
    def to_read(self, names: Collection[str]) -> CheckpointNames:
        if not is_neo(names):
            return self
        under_lm = any(name.startswith("lm.") for name in names)
        return self.neo(wrapped_adapters(names), under_lm)

    def neo(self, adapters: Adapters, under_lm: bool) -> CheckpointNames:
        """finetuneanon's layout, with MAGMA's wrapping for `adapters`."""
        renames = dict(_IN_ALL_LAYOUTS)
        sublayers = {"mlp": "mlp", "attention": "attn"}
        for site, adapter in adapters.items():
            sublayers[site], wrapper = wrapping(site, adapter.adapter_type)
            # An adapter is a Sequential of an optional norm, down, ReLU and up.
            down = int(adapter.add_layernorm)
            for module, index in {"norm": 0, "down": down, "up": down + 2}.items():
                renames[rf"{site}_adapter\.{module}"] = f"{wrapper}.adapter.{index}"
            renames[rf"{site}_adapter\.scale"] = f"{wrapper}.adapter_scale"
        renames[r"mlp\.up_proj"] = f"{sublayers['mlp']}.c_fc"
        renames[r"mlp\.down_proj"] = f"{sublayers['mlp']}.c_proj"
        renames[r"attn\.(\w+_proj)"] = rf"{sublayers['attention']}.attention.\1"
        lm = "lm." if under_lm else ""
        renames[r"^(transformer\.|lm_head\.)"] = rf"{lm}\1"
        return replace(self, prefix=lm + self.prefix, head=lm + self.head, renames=renames)

    def check_config(self, config: Config, stored: Mapping[str, Json]) -> None:
        assert isinstance(config, GPTJConfig)
        if stored.get("model_type") == "gpt_neo":
            check_finetuneanon_config(config, stored)
        elif stored.get("adapter_config"):
            require_among(type(config).from_dict(stored).adapter_options, config.adapter_options)

    def config_for(self, config: Config, shapes: Shapes) -> Config:
        """A GPT-Neo config tells neither of MAGMA's adapters nor of its longer head."""
        assert isinstance(config, GPTJConfig)
        if not is_neo(shapes):
            return config
        head_rows = max(config.vocab_size, stored_sizes(shapes).get("lm_head_size", 0))
        wanted = None if config.adapter_config is None else config.adapter_options
        adapters = stored_adapters(shapes, wanted)
        return replace(
            config,
            lm_head_size=config.lm_head_size or head_rows,
            tie_word_embeddings=False,
            adapter_config={site: asdict(adapter) for site, adapter in adapters.items()} or None,
        )

    def why_not_portable(self, config: Config) -> str | None:
        assert isinstance(config, GPTJConfig)
        if config.model_type == "gptj" and (config.adapter_config or config.lm_head_size):
            return "transformers' GPT-J has no adapters and no lm_head_size"
        return None


NAMES = GPTJNames(
    prefix="transformer.",
    embedding="wte.weight",
    head="lm_head.weight",
    leftovers=f"{_BUFFERS}|{_ALIASES}",
    renames=_IN_ALL_LAYOUTS | {r"\.up_proj\.": ".fc_in.", r"\.down_proj\.": ".fc_out."},
    fresh={"adapters": r"\w+_adapter"},
)
