"""What `jm.plan` returns, and how it prints."""

from dataclasses import asdict, dataclass

from jaxmodels.display import Displayed, Table, byte_size
from jaxmodels.errors import JsonObject

# The fields that add up to `Plan.total`.
PARTS = ("weights", "cache", "gradients", "optimizer_state", "activations")
MESHES_SHOWN = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Displayed):
    """What one device needs, in bytes. `activations`, `communication` and speed are estimates.

    Attributes:
        name: Of the model.
        options: The arguments of `jm.plan` that it holds for, with the defaults filled in.
        total: The sum of `weights`, `cache`, `gradients`, `optimizer_state` and `activations`.
            With `num_generations` it is less, since the cache is freed for each update.
        compiled_total: With `compile`, the same by the hardware's compiler.
        padding: How much of the weights and the cache is there only to make an axis divide.
        communication: The size of a device's collectives, for each token that it works on.
        idle_share: In a pipeline, how much of a step the average stage spends without real work.
        hardware: Its name, if that was given.
        tokens_per_second: On that hardware at its peak rates, over all devices. For a model that
            generates, these are decoded tokens.
        bound_by: What sets that speed: "compute", "memory" or "links".
        step_seconds: How long each of those three takes over a step.
        memory: What JAX can use of a device, if that or the hardware was given.
        fits: Whether `compiled_total`, or else `total`, is within `memory`. None without one.
        advice: If it doesn't fit, changes with which it would.
        alternatives: With `devices` or `hardware`, the plans for the other meshes, best first.
    """

    name: str
    options: JsonObject
    weights: int
    cache: int
    gradients: int
    optimizer_state: int
    activations: int
    total: int
    compiled_total: int | None = None
    padding: int
    communication: int
    idle_share: float = 0.0
    hardware: str | None = None
    tokens_per_second: float | None = None
    bound_by: str | None = None
    step_seconds: dict[str, float] | None = None
    memory: int | None
    fits: bool | None
    advice: tuple[str, ...] = ()
    alternatives: tuple["Plan", ...] = ()

    @property
    def label(self) -> str:
        """Its mesh, in words."""
        words = [f"{axis}={self.options[axis]}" for axis in ("tp", "dp")]
        others = ("fsdp", "ep", "cp", "pp")
        words += [f"{axis}={self.options[axis]}" for axis in others if self.options[axis] > 1]
        if self.options["sequence_parallel"]:
            words.append("sequence parallel")
        return ", ".join(words)

    def to_dict(self) -> JsonObject:
        """Dicts, lists and numbers, ready for JSON."""
        return asdict(self)

    def _tables(self) -> list[Table]:
        plans = (self, *self.alternatives)
        shown = [plan._cells() for plan in plans[:MESHES_SHOWN]]
        header = tuple(dict.fromkeys(heading for cells in shown for heading in cells))
        rows = [tuple(cells.get(heading, "") for heading in header) for cells in shown]
        tables = [Table(f"{describe(self)}. On each device:", header, rows)]
        if len(plans) > MESHES_SHOWN:
            tables.append(Table(f"These are the best {MESHES_SHOWN} of {len(plans)} meshes."))
        if self.advice:
            title = f"It doesn't fit. For {self.label}:"
            tables.append(Table(title, (), [(line,) for line in self.advice]))
        return tables

    def _cells(self) -> dict[str, str]:
        """Its row of the table, by the columns' headings."""
        cells = {"mesh": self.label}
        unused = ["cache"] if self.options["train"] else ["gradients", "optimizer_state"]
        for part in PARTS:
            if part not in unused or "num_generations" in self.options:
                cells[part.replace("_", " ")] = byte_size(getattr(self, part))
        cells["total"] = byte_size(self.total)
        if self.compiled_total is not None:
            cells["compiled"] = byte_size(self.compiled_total)
        cells["padding"] = byte_size(self.padding)
        if self.tokens_per_second is None:
            cells["sent per token"] = byte_size(self.communication)
        else:
            cells["estimated tokens/s"] = f"{rounded_speed(self):,.10g}"
            cells["bound by"] = str(self.bound_by)
        if self.memory is not None:
            cells[f"fits {byte_size(self.memory)}"] = "yes" if self.fits else "no"
        if self.idle_share:
            cells["idle"] = f"{self.idle_share:.0%}"
        return cells


def rounded_speed(plan: Plan) -> float:
    """Tokens a second, to the three digits that are more than a roofline can promise."""
    return float(f"{plan.tokens_per_second:.3g}")


def describe(plan: Plan) -> str:
    """What it is a plan for, in a line."""
    options = plan.options
    if options["train"] is None:
        activity = "inference"
    elif options["train"] == "all":
        activity = "training all weights"
    else:
        activity = f"training {options['train']}"
    words = [plan.name if plan.hardware is None else f"{plan.name} on {plan.hardware}"]
    words.append(f"{activity} in {options['dtype']}")
    if options["quantize"]:
        words.append(f"{options['quantize']} weights")
    groups = f" x {options['num_generations']} completions" if "num_generations" in options else ""
    words.append(f"{options['batch_size']}{groups} x {options['sequence_length']:,} tokens")
    if options["accumulate"] > 1:
        words.append(f"in {options['accumulate']} parts")
    if options["rematerialize"]:
        words.append("rematerialized")
    return ", ".join(words)
