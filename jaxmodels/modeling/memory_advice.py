"""What to change when a model doesn't fit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError

Options = Mapping[str, Any]  # by the names of `jm.plan`'s arguments
Ladder = Sequence[Options]  # ever larger changes of one kind


def advice(
    options: Options, needs: Callable[[Options], int], limit: float, meshes: Ladder = ()
) -> list[str]:
    """The mildest change of each kind with which `needs` is within `limit`.

    Only what is in `options` is changed, and the mesh only to one of `meshes`, which the user has
    the devices for. Where no one change is enough, they add up.
    """

    def total(change: Options) -> float:
        try:
            return needs({**options, **change})
        except JaxModelsError:  # it doesn't go with the other options
            return math.inf

    ladders = [ladder for ladder in (meshes, *_ladders(options)) if ladder]
    found = [_mildest([ladder], total, limit) for ladder in ladders]
    if not any(found):
        found = [_mildest(ladders, total, limit)]
    lines = [
        f"With {' and '.join(f'{n}={v!r}' for n, v in change.items() if v != options[n])}, "
        f"each device needs {byte_size(int(total(change)))}."
        for change in found
        if change
    ]
    return lines or ["No change of options makes it fit on these devices."]


def _mildest(ladders: list[Ladder], total: Callable[[Options], float], limit: float) -> Options:
    """Climb to the top of one ladder after another until it fits, and then step back down each."""

    def joined(steps: Mapping[int, Options]) -> Options:
        return {name: value for step in steps.values() for name, value in step.items()}

    chosen: dict[int, Options] = {}
    for index, ladder in enumerate(ladders):
        if total(joined(chosen)) <= limit:
            break
        chosen[index] = min([{}, *ladder], key=lambda step: total(joined(chosen | {index: step})))
    if total(joined(chosen)) > limit:
        return {}
    for index in reversed(chosen):
        steps = ({}, *ladders[index])
        chosen[index] = next(s for s in steps if total(joined(chosen | {index: s})) <= limit)
    return joined(chosen)


def _ladders(options: Options) -> list[Ladder]:
    """Those that alter the results come last."""
    train, rows, length = map(options.get, ("train", "batch_size", "sequence_length"))
    values: dict[str, list] = {}
    if train:
        values["rematerialize"] = [] if options["rematerialize"] else [True]
        values["accumulate"] = _doublings(options["accumulate"], options["batch_size"])
    if options["dtype"] == "float32":
        values["dtype"] = ["bfloat16"]
    if train == "all":
        values["train"] = ["lora"]
    values["quantize"] = {None: ["int8", "int4"], "int8": ["int4"]}.get(options["quantize"], [])
    if rows and not train:
        values["batch_size"] = [rows // n for n in _doublings(1, rows)]
    if length:
        values["sequence_length"] = [length // n for n in _doublings(1, length // 256)]
    return [[{name: value} for value in each] for name, each in values.items()]


def _doublings(start: int, most: int) -> list[int]:
    return [start << power for power in range(1, (most // start).bit_length())]
