"""What the tensors of a checkpoint in finetuneanon's or MAGMA's layout say about its model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import NamedTuple

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.adapter import AdapterConfig
from jaxmodels.modeling.config import Shapes

Adapters = Mapping[str, AdapterConfig]  # by site: "mlp" or "attention"


class Wrapping(NamedTuple):
    """Where, within a block, MAGMA keeps a sublayer that has an adapter, and that adapter."""

    sublayer: str
    wrapper: str


def wrapping(site: str, adapter_type: str) -> Wrapping:
    if adapter_type == "normal":
        return Wrapping("mlp.0", "mlp.1") if site == "mlp" else Wrapping("attn.attn_block", "attn")
    return Wrapping("mlp.module", "mlp") if site == "mlp" else Wrapping("attn.module", "attn")


def is_neo(names: Collection[str]) -> bool:
    """Whether tensors with these names are in GPT-Neo's layout, as both of those forks are."""
    return any(".c_fc." in name or ".attention.q_proj." in name for name in names)


def wrapped_adapters(names: Collection[str]) -> dict[str, AdapterConfig]:
    """The adapters that MAGMA's names show. Names don't show the `downsample_factor`."""
    within_blocks = {re.sub(r"^.*\bh\.\d+\.", "", name) for name in names}
    adapters = {}
    for site in ("mlp", "attention"):
        for adapter_type in ("normal", "parallel"):
            sublayer, wrapper = wrapping(site, adapter_type)
            if not any(name.startswith(f"{sublayer}.") for name in within_blocks):
                continue
            is_scaled = adapter_type == "parallel" and f"{wrapper}.adapter_scale" in within_blocks
            adapters[site] = AdapterConfig(
                adapter_type="scaled_parallel" if is_scaled else adapter_type,
                add_layernorm=f"{wrapper}.adapter.3.weight" in within_blocks,
            )
    return adapters


def stored_sizes(shapes: Shapes) -> dict[str, int]:
    """By the config's names. No shape shows the number of heads or the rotary dimension."""
    sizes = {}
    if table := _matrix_shape(shapes, r"\bwte"):
        sizes["vocab_size"], sizes["hidden_size"] = table
    if head := _matrix_shape(shapes, r"\blm_head"):
        sizes["lm_head_size"] = head[0]
    if up_projection := _matrix_shape(shapes, r"\bc_fc"):
        sizes["intermediate_size"] = up_projection[0]
    layers = [int(number) for name in shapes for number in re.findall(r"\bh\.(\d+)", name)]
    if layers:
        sizes["num_hidden_layers"] = max(layers) + 1
    return sizes


def stored_adapters(shapes: Shapes, wanted: Adapters | None) -> Adapters:
    """The checkpoint's adapters. If `wanted` is given, those, and they must include them."""
    stored = {}
    for site, adapter in wrapped_adapters(shapes).items():
        # Several factors may give one width, so keep the one that is wanted if it does.
        factor = (wanted or {}).get(site, adapter).downsample_factor
        sublayer = "mlp" if site == "mlp" else "attn"
        down = _matrix_shape(shapes, rf"\.{sublayer}\.(1\.)?adapter\.{int(adapter.add_layernorm)}")
        if down is not None:
            bottleneck, width = down
            factor = factor if width // factor == bottleneck else width // bottleneck
        stored[site] = replace(adapter, downsample_factor=factor)
    if wanted is None:
        return stored
    require_among(stored, wanted)
    return wanted


def require_among(stored: Adapters, wanted: Adapters) -> None:
    """Adapters can be added, but trained ones would mean something else under other options."""
    problems = []
    for site, adapter in stored.items():
        if wanted.get(site) != adapter:
            asked_for = asdict(wanted[site]) if site in wanted else "none"
            problems.append(
                f"its {site} adapters are {asdict(adapter)}, but the config asks for {asked_for}"
            )
    if problems:
        raise JaxModelsError("The checkpoint's adapters don't match:", problems)


def _matrix_shape(shapes: Shapes, module_pattern: str) -> tuple[int, ...] | None:
    for name, shape in shapes.items():
        if re.search(rf"{module_pattern}\.weight$", name) and len(shape) == 2 and all(shape):
            return shape
    return None
