"""What `reasoning_effort` means for a template: its variables, or a budget of tokens."""

from typing import NamedTuple

from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.text.probes import EFFORTS, ThinkingControls

# For a template that has no levels of its own. The higher efforts have no limit.
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 8192}


class Effort(NamedTuple):
    variables: JsonObject
    budget: int | None  # the most tokens that the thought may have


def resolve_effort(effort: str | None, variables: JsonObject, controls: ThinkingControls) -> Effort:
    """Of the caller's `variables`, `enable_thinking` goes to the template's switch."""
    variables = dict(variables)
    if controls.switch not in (None, "enable_thinking") and "enable_thinking" in variables:
        variables.setdefault(str(controls.switch), variables.pop("enable_thinking"))
    if effort is None:
        return Effort(variables, None)

    wanted: JsonObject = {}
    if controls.switch is not None:
        wanted[controls.switch] = effort != "none"
    is_switched_off = effort == "none" and controls.switch is not None
    if controls.effort_variable is not None and not is_switched_off:
        wanted[controls.effort_variable] = _nearest(effort, controls.efforts)
    for name, value in wanted.items():
        if variables.setdefault(name, value) != value:
            raise JaxModelsError(
                f"A reasoning effort of {effort!r} contradicts the template's variable {name!r}. "
                "Give only one of them."
            )

    if effort == "none":
        return Effort(variables, 0)
    return Effort(variables, _BUDGETS.get(effort) if controls.effort_variable is None else None)


def _nearest(effort: str, known: tuple[str, ...]) -> str:
    """Of two that are as near, the higher. Any effort is more than "none"."""
    candidates = [level for level in reversed(known) if level != "none" or effort == "none"]
    return min(candidates, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
