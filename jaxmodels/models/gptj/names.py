"""GPT-J's checkpoint names, in three layouts.

transformers' is the plain one. finetuneanon's fork stores GPT-J as GPT-Neo. MAGMA takes that
model and wraps sublayers in adapters, so that a sublayer's names depend on its adapter's type.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from jaxmodels.layers.adapter import AdapterConfig
from jaxmodels.modeling.names import CheckpointNames

_PLAIN = {
    r"^model\.": "transformer.",
    r"\bembed_tokens\.": "wte.",
    r"\blayers\.": "h.",
    r"^(transformer\.)?norm\.": r"\1ln_f.",
    r"^lm_head_bias": "lm_head.bias",
    r"\.o_proj\.": ".out_proj.",
}
_BUFFERS = r"\.(attn|attention)\.(bias|masked_bias|scale_attn|sin|cos|embed_positions)$"
_ALIASES = r"^(word_embedding\.weight$|transformer\.\d)"  # MAGMA's, for what it holds under `lm`

# Where MAGMA keeps a sublayer and its adapter, if that is `normal` and if it is parallel.
_WRAPPED = {
    "mlp": [("mlp.0", "mlp.1"), ("mlp.module", "mlp")],
    "attention": [("attn.attn_block", "attn"), ("attn.module", "attn")],
}


@dataclass(frozen=True, kw_only=True)
class GPTJNames(CheckpointNames):
    def to_read(self, names: Collection[str]) -> CheckpointNames:
        if not is_neo(names):
            return self
        return self.neo(wrapped_adapters(names), any(name.startswith("lm.") for name in names))

    def neo(self, adapters: Mapping[str, AdapterConfig], under_lm: bool) -> CheckpointNames:
        """finetuneanon's layout, with MAGMA's wrapping for `adapters`."""
        homes, renames = {"mlp": "mlp", "attention": "attn"}, {}
        for site, adapter in adapters.items():
            homes[site], wrapper = _WRAPPED[site][adapter.adapter_type != "normal"]
            first = int(adapter.add_layernorm)
            for part, place in {"norm": 0, "down": first, "up": first + 2}.items():
                renames[rf"{site}_adapter\.{part}"] = f"{wrapper}.adapter.{place}"
            renames[rf"{site}_adapter\.scale"] = f"{wrapper}.adapter_scale"
        renames[r"mlp\.up_proj"] = f"{homes['mlp']}.c_fc"
        renames[r"mlp\.down_proj"] = f"{homes['mlp']}.c_proj"
        renames[r"attn\.(\w+_proj)"] = rf"{homes['attention']}.attention.\1"
        lm = "lm." if under_lm else ""
        renames[r"^(transformer\.|lm_head\.)"] = rf"{lm}\1"
        return replace(
            self, prefix=lm + self.prefix, head=lm + self.head, renames={**_PLAIN, **renames}
        )


NAMES = GPTJNames(
    prefix="transformer.",
    embedding="wte.weight",
    head="lm_head.weight",
    leftovers=f"{_BUFFERS}|{_ALIASES}",
    renames=_PLAIN | {r"\.up_proj\.": ".fc_in.", r"\.down_proj\.": ".fc_out."},
    fresh={"adapters": r"\w+_adapter"},
)


def is_neo(names: Collection[str]) -> bool:
    return any(".c_fc." in name or ".attention.q_proj." in name for name in names)


def wrapped_adapters(names: Collection[str]) -> dict[str, AdapterConfig]:
    """The adapters that MAGMA's names show. Names don't show the `downsample_factor`."""
    within_blocks = {re.sub(r"^.*\bh\.\d+\.", "", name) for name in names}
    found = {}
    for site, places in _WRAPPED.items():
        for kind, (home, wrapper) in zip(("normal", "parallel"), places, strict=True):
            if any(name.startswith(f"{home}.") for name in within_blocks):
                scaled = kind == "parallel" and f"{wrapper}.adapter_scale" in within_blocks
                found[site] = AdapterConfig(
                    adapter_type="scaled_parallel" if scaled else kind,
                    add_layernorm=f"{wrapper}.adapter.3.weight" in within_blocks,
                )
    return found
