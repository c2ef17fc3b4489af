"""What the shapes of a checkpoint in finetuneanon's or MAGMA's layout say about its model."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.adapter import AdapterConfig
from jaxmodels.modeling.config import Shapes
from jaxmodels.models.gptj.names import wrapped_adapters


def stored_sizes(shapes: Shapes) -> dict[str, int]:
    """By the config's names. No shape shows the number of heads or the rotary dimension."""
    sizes = {}
    if table := _matrix(shapes, r"\bwte"):
        sizes["vocab_size"], sizes["hidden_size"] = table
    if head := _matrix(shapes, r"\blm_head"):
        sizes["lm_head_size"] = head[0]
    if up := _matrix(shapes, r"\bc_fc"):
        sizes["intermediate_size"] = up[0]
    if layers := [int(found[1]) for name in shapes if (found := re.search(r"\bh\.(\d+)", name))]:
        sizes["num_hidden_layers"] = max(layers) + 1
    return sizes


def stored_adapters(
    shapes: Shapes, wanted: Mapping[str, AdapterConfig] | None
) -> Mapping[str, AdapterConfig]:
    """The checkpoint's adapters. If `wanted` is given, those, and they must include them."""
    stored = wrapped_adapters(shapes)
    for site, found in stored.items():
        home = "mlp" if site == "mlp" else "attn"
        factor = (wanted or {}).get(site, found).downsample_factor
        down = _matrix(shapes, rf"\.{home}\.(1\.)?adapter\.{int(found.add_layernorm)}")
        if down and down[1] // factor != down[0]:
            factor = down[1] // down[0]
        stored[site] = replace(found, downsample_factor=factor)
    if wanted is None:
        return stored
    require_among(stored, wanted)
    return wanted


def require_among(stored: Mapping[str, AdapterConfig], wanted: Mapping[str, AdapterConfig]) -> None:
    if problems := [
        f"its {site} adapters are {asdict(found)}, "
        f"but the config asks for {asdict(wanted[site]) if site in wanted else 'none'}"
        for site, found in stored.items()
        if wanted.get(site) != found
    ]:
        raise JaxModelsError("The checkpoint's adapters don't match:", problems)


def _matrix(shapes: Shapes, module: str) -> tuple[int, ...] | None:
    found = (shape for name, shape in shapes.items() if re.search(rf"{module}\.weight$", name))
    return next((shape for shape in found if len(shape) == 2 and all(shape)), None)
