"""What a model would take on each device, and what to change if that is too much."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import jax

from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import dotted

Options = Mapping[str, Any]  # by the names of `jm.plan`'s arguments
_MOST_DEVICES = 1024


def at_depth(layers: int, tree: Any, size: Callable[[Any], float] = device_bytes) -> int:
    """The bytes of `tree` if its one layer were that many. Building them all would be slow."""
    leaves = jax.tree.leaves_with_path(tree)
    return round(sum(size(x) * (layers if "layers.0." in dotted(p) else 1) for p, x in leaves))


def advice(options: Options, needs: Callable[[Options], int], limit: float) -> list[str]:
    """The mildest change of each kind with which `needs` is within `limit`.

    Only what is in `options` is changed. Where no change but more devices is enough, they add up.
    """

    def first_to_fit(base: Options, changes: list[Options]) -> Iterator[str]:
        for change in changes:
            with suppress(JaxModelsError):  # it doesn't go with the other options
                if (total := needs({**options, **base, **change})) <= limit:
                    words = " and ".join(f"{n}={v!r}" for n, v in {**base, **change}.items())
                    yield f"With {words}, each device needs {byte_size(total)}."
                    return

    ladders = _ladders(options)
    found = [line for ladder in ladders for line in first_to_fit({}, ladder)]
    together: dict[str, Any] = {}
    for ladder in ladders:
        if found or (found := list(first_to_fit(together, ladder))):
            break
        together |= ladder[-1]
    if "tp" in options:
        doublings = (2**power for power in range(_MOST_DEVICES.bit_length()))
        found += first_to_fit({}, [{"tp": tp} for tp in doublings if tp > options["tp"]])
    return found or ["No change of options makes it fit. It needs devices with more memory."]


def _ladders(options: Options) -> list[list[Options]]:
    """Each lists ever larger changes to one option. Those that alter the results come last."""
    train, rows, length = map(options.get, ("train", "batch_size", "sequence_length"))
    ladders: dict[str, Any] = {
        "fully_sharded": train and options["dp"] > 1 and not options["quantize"] and [True],
        "rematerialize": train and [True],
        "accumulate": train and _doublings(options["accumulate"], options["batch_size"]),
        "dtype": options["dtype"] == "float32" and ["bfloat16"],
        "train": train == "all" and ["lora"],
        "quantize": not options.get("fully_sharded")
        and {None: ["int8", "int4"], "int8": ["int4"]}.get(options["quantize"]),
        "batch_size": rows and not train and [rows // n for n in _doublings(1, rows)],
        "sequence_length": length and [length // n for n in _doublings(1, length // 256)],
    }
    steps: list[list[Options]] = [
        [{n: v} for v in values or () if v != options[n]] for n, values in ladders.items()
    ]
    return [ladder for ladder in steps if ladder]


def _doublings(start: int, most: int) -> list[int]:
    return [start << power for power in range(1, (most // start).bit_length())]
