"""What to change when a model doesn't fit, for `jm.plan` and for `jm.load`'s refusal.

Each kind of change is a ladder of ever larger steps, such as int8 and then int4. The advice is the
lowest step that fits on each ladder, or if there is none, steps on several ladders together.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError

Options = Mapping[str, Any]  # some of `jm.plan`'s keyword arguments
Ladder = Sequence[Options]
_SHORTEST_ROW = 256  # tokens, below which we don't advise going
_NARROWER_FORMATS = {None: ["int8", "int4"], "int8": ["int4"]}


def advice(
    options: Options, needs: Callable[[Options], int], limit: float, meshes: Ladder = ()
) -> list[str]:
    """A sentence for each change of `options` with which `needs` is within `limit`.

    Only what is in `options` is changed, and the mesh only to one of `meshes`, which the user has
    the devices for.
    """

    def bytes_with(change: Options) -> float:
        try:
            return needs({**options, **change})
        except JaxModelsError:  # the change doesn't go with the other options
            return math.inf

    def sentence(change: Options) -> str:
        changed = [f"{name}={value!r}" for name, value in change.items() if value != options[name]]
        size = byte_size(int(bytes_with(change)))
        return f"With {' and '.join(changed)}, each device needs {size}."

    ladders = [ladder for ladder in (meshes, *_ladders(options)) if ladder]
    changes = [_mildest_change([ladder], bytes_with, limit) for ladder in ladders]
    if not any(changes):
        changes = [_mildest_change(ladders, bytes_with, limit)]
    if not any(changes):
        return ["No change of options makes it fit on these devices."]
    return [sentence(change) for change in changes if change]


def _mildest_change(
    ladders: Sequence[Ladder], bytes_with: Callable[[Options], float], limit: float
) -> Options:
    """Climb one ladder after another until it fits, and then step back down each. Empty if none."""
    steps: list[Options] = [{} for _ in ladders]  # the one taken on each ladder

    def bytes_with_step(index: int, step: Options) -> float:
        return bytes_with(_merged([*steps[:index], step, *steps[index + 1 :]]))

    climbed = []
    for index, ladder in enumerate(ladders):
        if bytes_with(_merged(steps)) <= limit:
            break
        steps[index] = min([{}, *ladder], key=lambda step: bytes_with_step(index, step))
        climbed.append(index)
    if bytes_with(_merged(steps)) > limit:
        return {}
    for index in reversed(climbed):
        from_the_ground = {}, *ladders[index]
        fitting = (step for step in from_the_ground if bytes_with_step(index, step) <= limit)
        steps[index] = next(fitting)
    return _merged(steps)


def _merged(steps: Iterable[Options]) -> Options:
    return {name: value for step in steps for name, value in step.items()}


def _ladders(options: Options) -> list[Ladder]:
    """Those that alter the results come last."""
    train, rows, length = map(options.get, ("train", "batch_size", "sequence_length"))
    values: dict[str, Sequence[object]] = {}
    if train and not options["rematerialize"]:
        values["rematerialize"] = [True]
    generations = options.get("num_generations", 1)
    if train:
        values["accumulate"] = _doublings(
            options["accumulate"], options["batch_size"] * generations
        )
    if options["dtype"] == "float32":
        values["dtype"] = ["bfloat16"]
    if train == "all":
        values["train"] = ["lora"]
    values["quantize"] = _NARROWER_FORMATS.get(options["quantize"], [])
    if rows and (not train or generations > 1):  # which both fill a cache
        values["batch_size"] = [rows // factor for factor in _doublings(1, rows)]
    if length:
        factors = _doublings(1, length // _SHORTEST_ROW)
        values["sequence_length"] = [length // factor for factor in factors]
    return [[{name: value} for value in ladder] for name, ladder in values.items()]


def _doublings(start: int, most: int) -> list[int]:
    """Twice `start`, four times, and so on up to `most`."""
    return [start * 2**power for power in range(1, (most // start).bit_length())]
