"""What the shapes of a checkpoint in finetuneanon's or MAGMA's layout say about its model."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.adapter import AdapterConfig
from jaxmodels.models.config import Shapes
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
    stored, problems = wrapped_adapters(shapes), []
    for site, found in stored.items():
        asked = (wanted or {}).get(site)
        down = rf"\.{'mlp' if site == 'mlp' else 'attn'}\.(1\.)?adapter\.{int(found.add_layernorm)}"
        factor = (asked or found).downsample_factor
        middle, width = _matrix(shapes, down) or (1, factor)
        factor = factor if width // factor == middle else width // middle
        stored[site] = found = replace(found, downsample_factor=factor)
        if wanted is not None and asked != found:
            problems.append(
                f"its {site} adapters are {asdict(found)}, "
                f"but the config asks for {'none' if asked is None else asdict(asked)}"
            )
    if problems:
        raise JaxModelsError("The adapters don't match:", problems)
    return stored if wanted is None else wanted


def _matrix(shapes: Shapes, module: str) -> tuple[int, ...] | None:
    found = (shape for name, shape in shapes.items() if re.search(rf"{module}\.weight$", name))
    return next((shape for shape in found if len(shape) == 2 and all(shape)), None)
