"""`jm.plan`: what each device will hold, whether that fits, and what to change if it doesn't."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from jax.typing import DTypeLike

from jaxmodels.checkpoints.loading import chosen_dtype
from jaxmodels.display import Displayed, Table, byte_size, parse_size
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.models.advice import advice
from jaxmodels.models.base import Model
from jaxmodels.models.decoder import context_length
from jaxmodels.models.overrides import require_no_override
from jaxmodels.models.sizing import sample_layers
from jaxmodels.planning.activations import activation_bytes
from jaxmodels.planning.communication import communicated_bytes
from jaxmodels.planning.resident import resident_bytes
from jaxmodels.planning.sources import ModelSpec, model_spec
from jaxmodels.planning.workload import Workload
from jaxmodels.quantization.quantize import quantization_of

PARTS = ("weights", "cache", "gradients", "optimizer_state", "activations")


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Displayed):
    """What one device needs, in bytes. Only `activations` and `communication` are estimates.

    Attributes:
        name: Of the model.
        options: The arguments of `jm.plan` that it holds for, with the defaults filled in.
        total: The sum of `weights`, `cache`, `gradients`, `optimizer_state` and `activations`.
        padding: How much of the weights and the cache is there only to make an axis divide.
        communication: The size of a device's collectives, for each token that it works on.
        memory: What a device has, if that was given.
        fits: Whether `total` is within `memory`. None without one.
        advice: If it doesn't fit, changes with which it would.
        alternatives: With `devices`, the plans for the other meshes, best first.
    """

    name: str
    options: dict[str, Any]
    weights: int
    cache: int
    gradients: int
    optimizer_state: int
    activations: int
    total: int
    padding: int
    communication: int
    memory: int | None
    fits: bool | None
    advice: tuple[str, ...] = ()
    alternatives: tuple["Plan", ...] = ()

    @property
    def label(self) -> str:
        """Its mesh, in words."""
        sharded = ", fully sharded" if self.options["fully_sharded"] else ""
        return f"tp={self.options['tp']}, dp={self.options['dp']}{sharded}"

    def to_dict(self) -> dict[str, Any]:
        """Dicts, lists and numbers, ready for JSON."""
        return asdict(self)

    def _tables(self) -> list[Table]:
        names = [*(n for n in PARTS if getattr(self, n)), "total", "padding", "communication"]
        verdict = [] if self.memory is None else [f"fits {byte_size(self.memory)}"]
        header = "mesh", *(n.replace("_", " ") for n in names[:-1]), "sent per token", *verdict
        rows = [
            (each.label, *(byte_size(getattr(each, n)) for n in names))
            + ("yes" if each.fits else "no",) * len(verdict)
            for each in (self, *self.alternatives)
        ]
        tables = [Table(f"{self.name}, {describe(self.options)}. On each device:", header, rows)]
        if self.advice:
            title = f"It doesn't fit. For {self.label}:"
            tables.append(Table(title, (), [(line,) for line in self.advice]))
        return tables


def describe(options: Mapping[str, Any]) -> str:
    kind = {None: "inference", "all": "training all weights"}.get(options["train"])
    words = [f"{kind or 'training ' + options['train']} in {options['dtype']}"]
    if options["quantize"]:
        words.append(f"{options['quantize']} weights")
    words.append(f"{options['batch_size']} x {options['sequence_length']:,} tokens")
    if options["accumulate"] > 1:
        words.append(f"in {options['accumulate']} parts")
    if options["rematerialize"]:
        words.append("rematerialized")
    return ", ".join(words)


def plan(
    source: Any,
    *,
    tp: int | None = None,
    dp: int | None = None,
    devices: int | None = None,
    memory: int | str | None = None,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    dtype: DTypeLike = "auto",
    quantize: str | None = None,
    train: str | None = None,
    lora_rank: int | None = None,
    accumulate: int = 1,
    rematerialize: bool = False,
    fully_sharded: bool = False,
    optimizer: Any = None,
    revision: str | None = None,
) -> Plan:
    """Work out what each device will hold, without weights and without the devices.

    Args:
        source: A built-in name such as "llama-3-70b", a hub name, a folder, a config.json, one of
            our configs, or a model, whose mesh, dtype and quantization are then the defaults.
        tp: Devices to split the model over. By default, 1.
        dp: Copies to split a batch over. By default, 1.
        devices: In place of `tp` and `dp`: plan every mesh of this many, and return the best.
        memory: Of each device, in bytes or like "16GiB".
        batch_size: Rows over all devices. By default, 1, or 8 in training.
        sequence_length: Tokens in a row, prompt and answer together. By default, up to 2,048.
        dtype: To compute in. "auto" is what the config states, or else float32.
        quantize: "int8" or "int4".
        train: "all", "lora" or "adapters". By default, the plan is for inference.
        lora_rank: On every projection. By default, 8.
        accumulate: As in `jm.train_step`.
        rematerialize: As in `jm.TrainState.create`.
        fully_sharded: FSDP: whether weights and optimizer state are also split over `dp`.
        optimizer: One of optax's. By default, AdamW.
        revision: A branch, tag or commit on the hub.
    """
    limit = None if memory is None else parse_size("memory", memory)
    if limit is not None and limit < 4096:
        raise JaxModelsError(f'memory={memory} would be {limit} bytes. Give a unit, as in "24GiB".')
    if devices is not None:
        require_int("devices", devices, 1)
        if (tp, dp) != (None, None):
            raise JaxModelsError("Give devices to compare meshes, or tp and dp to plan one.")
    if isinstance(source, Model):
        quantize = quantize or quantization_of(source)
        if (tp, dp, devices) == (None, None, None):
            tp, dp = map(source.layout.shards, ("mlp", "batch"))
    chosen, spec = chosen_dtype(dtype), model_spec(source, revision)
    own = "bfloat16" if train and spec.dtype == "float16" else spec.dtype or "float32"
    outline = spec.model_class(sample_layers(spec.model_class, spec.config).config, rngs=None)
    if hasattr(outline, "head"):
        require_no_override(outline)
    context = context_length(outline)
    work = Workload(
        tp=1 if tp is None else tp,
        dp=(devices or 1) if dp is None else dp,
        batch_size=(8 if train else 1) if batch_size is None else batch_size,
        sequence_length=min(2048, context) if sequence_length is None else sequence_length,
        dtype=own if chosen is None else chosen.name,
        quantize=quantize,
        train=train,
        lora_rank=lora_rank,
        accumulate=accumulate,
        rematerialize=rematerialize,
        fully_sharded=fully_sharded,
        optimizer=optimizer,
    )
    if work.sequence_length > context:
        raise JaxModelsError(f"{spec.name} takes at most {context} tokens. Plan for fewer.")
    best, *others = (
        [_plan(spec, work, limit)] if devices is None else _ranked(spec, work, limit, devices)
    )
    if limit is None or best.fits:
        return replace(best, alternatives=tuple(others))
    lines = advice(best.options, lambda new: _plan(spec, replace(work, **new)).total, limit)
    return replace(best, alternatives=tuple(others), advice=tuple(lines))


def _plan(spec: ModelSpec, work: Workload, memory: int | None = None) -> Plan:
    model, layers = work.shallow_model(spec)
    sizes = resident_bytes(model, layers, work)
    sizes["activations"] = activation_bytes(model, layers, work, sizes["gradients"])
    total = sum(sizes[name] for name in PARTS)
    return Plan(
        name=spec.name,
        options={name: value for name, value in vars(work).items() if name != "optimizer"},
        total=total,
        communication=communicated_bytes(model, layers, work, sizes),
        memory=memory,
        fits=None if memory is None else total <= memory,
        **sizes,  # type: ignore[arg-type]
    )


def _ranked(spec: ModelSpec, work: Workload, memory: int | None, devices: int) -> list[Plan]:
    """Those that fit, by how few copies idle and then how little is sent. The rest by size."""
    plans, refusals = [], []
    for dp in (dp for dp in range(1, devices + 1) if devices % dp == 0):
        for sharded in {work.fully_sharded, bool(work.train)}:
            try:
                changed = replace(work, tp=devices // dp, dp=dp, fully_sharded=sharded)
                plans.append(_plan(spec, changed, memory))
            except JaxModelsError as error:  # FSDP doesn't suit every width or option
                refusals.append(error)
    if not plans:
        raise refusals[-1 if work.fully_sharded else 0]

    def rank(plan: Plan) -> tuple:
        dp = plan.options["dp"]
        idle_rows = -work.batch_size % (dp * work.accumulate)
        return (1, plan.total) if plan.fits is False else (0, idle_rows, plan.communication / dp)

    return sorted(plans, key=rank)
