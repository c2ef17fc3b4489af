"""What to change when a model doesn't fit."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError

Options = Mapping[str, Any]  # by the names of `jm.plan`'s arguments
Ladders = dict[str, list]  # for each option, ever larger changes to it
_KEEP_THE_RESULTS = ("fully_sharded", "rematerialize", "accumulate")
_MOST_DEVICES = 1024


def advice(options: Options, needs: Callable[[Options], int], limit: float) -> list[str]:
    """The mildest change of each kind with which `needs` is within `limit`.

    Only what is in `options` is changed. Where no change but more devices is enough, they add up.
    """

    def total(change: Options) -> float:
        try:
            return needs({**options, **change})
        except JaxModelsError:  # it doesn't go with the other options
            return math.inf

    ladders = _ladders(options)
    found = [_mildest({name: values}, total, limit) for name, values in ladders.items()]
    if not any(found):
        unsharded = {name: ladders[name] for name in ladders if name != "fully_sharded"}
        found = [_mildest(ladders, total, limit) or _mildest(unsharded, total, limit)]
    if more := [tp for tp in _doublings(1, _MOST_DEVICES) if tp > options.get("tp", math.inf)]:
        harmless = {name: ladders[name] for name in _KEEP_THE_RESULTS if name in ladders}
        found.append(_mildest(harmless | {"tp": more}, total, limit))
    lines = [
        f"With {' and '.join(f'{name}={value!r}' for name, value in change.items())}, "
        f"each device needs {byte_size(int(total(change)))}."
        for change in found
        if change
    ]
    return list(dict.fromkeys(lines)) or ["No change of options makes it fit on these devices."]


def _mildest(ladders: Ladders, total: Callable[[Options], float], limit: float) -> Options | None:
    """Climb to the top of one ladder after another until it fits, and then step back down each."""
    change: dict[str, Any] = {}
    for name, values in ladders.items():
        if total(change) <= limit:
            break
        if total(change | {name: values[-1]}) < math.inf:
            change[name] = values[-1]
    for name in reversed(list(change)):
        without = {other: value for other, value in change.items() if other != name}
        steps = [without, *(change | {name: value} for value in ladders[name])]
        change = next((step for step in steps if total(step) <= limit), change)
    return change if total(change) <= limit else None


def _ladders(options: Options) -> Ladders:
    """Those that alter the results come last."""
    train, rows, length = map(options.get, ("train", "batch_size", "sequence_length"))
    ladders: Ladders = {}
    if train:
        ladders |= {
            name: [True] for name in ("fully_sharded", "rematerialize") if not options[name]
        }
        ladders["accumulate"] = _doublings(
            options["accumulate"], options["batch_size"] // options["dp"]
        )
    if options["dtype"] == "float32":
        ladders["dtype"] = ["bfloat16"]
    if train == "all":
        ladders["train"] = ["lora"]
    ladders["quantize"] = {None: ["int8", "int4"], "int8": ["int4"]}.get(options["quantize"], [])
    if rows and not train:
        ladders["batch_size"] = [rows // n for n in _doublings(1, rows)]
    if length:
        ladders["sequence_length"] = [length // n for n in _doublings(1, length // 256)]
    return {name: values for name, values in ladders.items() if values}


def _doublings(start: int, most: int) -> list[int]:
    return [start << power for power in range(1, (most // start).bit_length())]
