"""`jm.plan`: what each device will hold, whether that fits, and what to change if it doesn't."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

from jax.typing import DTypeLike

from jaxmodels.checkpoints.loading import chosen_dtype
from jaxmodels.display import byte_size, parse_size
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.decoder import context_length
from jaxmodels.modeling.memory_advice import Options, advice
from jaxmodels.modeling.overrides import require_no_override
from jaxmodels.modeling.sizing import sample_layers
from jaxmodels.planning.activations import activation_bytes
from jaxmodels.planning.communication import traffic
from jaxmodels.planning.compiling import compiled_total
from jaxmodels.planning.hardware import MOST_DEVICES, Hardware, parse_hardware
from jaxmodels.planning.meshes import candidate_meshes, mesh_of, roomier_meshes
from jaxmodels.planning.resident import resident_bytes
from jaxmodels.planning.result import PARTS, Plan, rounded_speed
from jaxmodels.planning.roofline import step_seconds, tokens_in_a_row
from jaxmodels.planning.sizes import ModelSizes
from jaxmodels.planning.sources import ModelSpec, model_spec
from jaxmodels.planning.workload import Workload
from jaxmodels.quantization.quantize import quantization_of

_MOST_OF_A_GPU = 0.9  # that we advise giving JAX. CUDA and NCCL need memory outside its pool


def plan(
    source: Any,
    *,
    tp: int | None = None,
    dp: int | None = None,
    fsdp: int | None = None,
    ep: int | None = None,
    cp: int | None = None,
    pp: int | None = None,
    sequence_parallel: bool = False,
    hardware: str | None = None,
    compile: bool = False,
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
    """Work out what each device will hold and how fast it can go, without weights or devices.

    Args:
        source: A built-in name such as "llama-3-70b", a hub name, a folder, a config.json, one of
            our configs, or a model, whose mesh, dtype and quantization are then the defaults.
        tp: Devices to split the model over. By default, 1.
        dp: Copies to split a batch over. By default, 1.
        fsdp: Devices to split both a batch and the stored weights over. By default, 1.
        ep: Devices to split both a batch and the experts over. By default, 1.
        cp: Devices to split each row's tokens over. By default, 1.
        pp: Stages to share the blocks out among. By default, 1.
        sequence_parallel: Also split norms and residuals over `tp`, as `Rules(residual="tp")` does.
        hardware: Such as "v5e-8", "v5p-128" or "h100x8". It gives `devices`, `memory` and an
            estimate of speed. With any of those sizes, only that mesh is planned on it. Of a GPU's
            memory, only what JAX takes counts: 75%, or `XLA_CLIENT_MEM_FRACTION`.
        compile: Also ask that hardware's compiler, which must be installed, about the best mesh.
        devices: In place of a mesh: plan every mesh of this many, and return the best.
        memory: What JAX may use of each device, in bytes or like "16GiB".
        batch_size: Rows over all devices. By default, 1, or 8 in training.
        sequence_length: Tokens in a row, prompt and answer together. By default, up to 2,048.
        dtype: To compute in. "auto" is what the config states, or else float32.
        quantize: "int8", "int4" or "w4a16". A checkpoint that is quantized needs none.
        train: "all", "lora" or "adapters". By default, the plan is for inference.
        lora_rank: On every projection. By default, 8.
        accumulate: As in `jm.train_step`.
        rematerialize: As in `jm.TrainState.create`.
        fully_sharded: In place of `fsdp`: split weights and optimizer state over `dp`.
        optimizer: One of optax's. By default, AdamW.
        revision: A branch, tag or commit on the hub.
    """
    given = {"tp": tp, "dp": dp, "fsdp": fsdp, "ep": ep, "cp": cp, "pp": pp}
    mesh = {axis: size for axis, size in given.items() if size is not None}
    rented = None if hardware is None else parse_hardware(hardware)
    _refuse_contradictions(mesh, rented, devices, memory, compile)
    if rented is None:
        limit = _memory_limit(memory)
    else:
        devices, limit = rented.devices, rented.chip.usable_memory
    if isinstance(source, Model):
        quantize = quantize or quantization_of(source)
        if not mesh and devices is None:
            mesh = mesh_of(source, fully_sharded)
            sequence_parallel |= source.layout.shards("residual") > mesh["cp"]

    chosen, spec = chosen_dtype(dtype), model_spec(source, revision)
    own = "bfloat16" if train and spec.dtype == "float16" else spec.dtype or "float32"
    work = Workload(
        tp=mesh.get("tp", 1),
        dp=mesh.get("dp", 1) if mesh else devices or 1,
        fsdp=mesh.get("fsdp", 1),
        ep=mesh.get("ep", 1),
        cp=mesh.get("cp", 1),
        pp=mesh.get("pp", 1),
        sequence_parallel=sequence_parallel and bool(mesh),
        batch_size=(8 if train else 1) if batch_size is None else batch_size,
        sequence_length=_checked_length(spec, sequence_length),
        dtype=own if chosen is None else chosen.name,
        quantize=quantize,
        train=train,
        lora_rank=lora_rank,
        accumulate=accumulate,
        rematerialize=rematerialize,
        fully_sharded=fully_sharded,
        optimizer=optimizer,
    )
    meshes = [mesh] if mesh else candidate_meshes(work, spec.config)
    options = [each | {"sequence_parallel": sequence_parallel} for each in meshes]
    best, *others = _ranked(spec, work, options, limit, rented)
    work = replace(work, **best.options)
    if compile and rented is not None:
        compiled = compiled_total(spec, work, rented.name)
        best = replace(best, compiled_total=compiled, fits=compiled <= rented.chip.usable_memory)
    if best.fits is False:
        best = replace(best, advice=_advice(spec, work, best, devices or work.devices))
    return replace(best, alternatives=tuple(others))


def _refuse_contradictions(
    mesh: dict[str, int], hardware: Hardware | None, devices: Any, memory: Any, compile: Any
) -> None:
    for axis, size in mesh.items():
        require_int(axis, size, 1, limit=MOST_DEVICES)
    if not isinstance(compile, bool):
        raise JaxModelsError(f"compile must be True or False, not {compile!r}.")
    if hardware is None:
        if compile:
            raise JaxModelsError('compile needs hardware to compile for, such as "h100x8".')
        if devices is not None:
            require_int("devices", devices, 1, limit=MOST_DEVICES)
            if mesh:
                raise JaxModelsError(
                    "Give devices to compare meshes, or sizes such as tp and dp to plan one."
                )
    elif devices is not None or memory is not None:
        extra = "memory" if devices is None else "devices"
        raise JaxModelsError(f"{hardware.name} gives both devices and memory. Leave out {extra}.")
    elif (needed := math.prod(mesh.values())) > hardware.devices:
        asked = " and ".join(f"{axis}={size}" for axis, size in mesh.items())
        raise JaxModelsError(
            f"A mesh with {asked} needs {needed} devices, and {hardware.name} has "
            f"{hardware.devices}. Leave the mesh out to compare those that it can have."
        )


def _memory_limit(memory: Any) -> int | None:
    limit = None if memory is None else parse_size("memory", memory)
    if limit is not None and limit < 4096:
        raise JaxModelsError(f'memory={memory} would be {limit} bytes. Give a unit, as in "24GiB".')
    return limit


def _checked_length(spec: ModelSpec, length: int | None) -> int:
    outline = spec.model_class(sample_layers(spec.model_class, spec.config).config, rngs=None)
    if hasattr(outline, "head"):
        require_no_override(outline)
    context = context_length(outline)
    if length is None:
        return min(2048, context)
    require_int("sequence_length", length, 1)
    if length > context:
        raise JaxModelsError(f"{spec.name} takes at most {context} tokens. Plan for fewer.")
    return length


def _plan(
    spec: ModelSpec, work: Workload, memory: int | None = None, hardware: Hardware | None = None
) -> Plan:
    model, layers = work.shallow_model(spec)
    held = resident_bytes(model, layers, work)
    sizes = ModelSizes.of(model, layers, work)
    on_tpu = hardware is not None and hardware.chip.platform == "tpu"
    held["activations"] = activation_bytes(sizes, work, held["gradients"], grouped=on_tpu)
    total, tokens = sum(held[name] for name in PARTS), work.rows * work.length
    result = Plan(
        name=spec.name,
        options={name: value for name, value in vars(work).items() if name != "optimizer"},
        total=total,
        communication=round(sum(traffic(sizes, work, tokens)) / tokens),
        idle_share=sizes.step_schedule.idle_share,
        memory=memory,
        fits=None if memory is None else total <= memory,
        **held,  # type: ignore[arg-type]
    )
    if hardware is None:
        return result
    seconds = step_seconds(sizes, work, held, hardware.chip)
    slowest = max(seconds, key=seconds.__getitem__)
    return replace(
        result,
        hardware=hardware.name,
        tokens_per_second=work.batch_size * tokens_in_a_row(sizes, work) / seconds[slowest],
        bound_by=slowest,
        step_seconds=seconds,
    )


def _ranked(
    spec: ModelSpec,
    work: Workload,
    meshes: list[dict[str, int]],
    memory: int | None,
    hardware: Hardware | None,
) -> list[Plan]:
    plans, refusals = [], []
    for mesh in meshes:
        try:
            plans.append(_plan(spec, replace(work, **mesh), memory, hardware))  # type: ignore[arg-type]
        except JaxModelsError as error:  # FSDP doesn't suit every option
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return sorted(plans, key=_rank)


def _rank(plan: Plan) -> tuple:
    """Those that fit come first, and the rest by size."""
    if plan.fits is False:
        return 1, plan.total
    if plan.step_seconds is not None:  # traffic is never wholly hidden, so it breaks a tie
        return 0, -rounded_speed(plan), plan.step_seconds["links"]
    copies = math.prod(plan.options[axis] for axis in ("dp", "fsdp", "ep"))
    idle_rows = -plan.options["batch_size"] % (copies * plan.options["accumulate"])
    return 0, idle_rows, plan.idle_share, plan.communication / (copies * plan.options["cp"])


def _advice(spec: ModelSpec, work: Workload, plan: Plan, devices: int) -> tuple[str, ...]:
    # What the compiler found beyond the estimate is assumed to stay.
    surplus = max(0, (plan.compiled_total or 0) - plan.total)
    hardware = None if plan.hardware is None else parse_hardware(plan.hardware)
    estimate = cache(lambda changed: _plan(spec, changed, hardware=hardware).total)

    def needs(options: Options) -> int:
        return estimate(replace(work, **options)) + surplus

    assert plan.memory is not None
    lines = list(advice(plan.options, needs, plan.memory, roomier_meshes(work, devices)))
    needed = plan.compiled_total or plan.total
    if hardware is not None and plan.memory < needed <= _MOST_OF_A_GPU * hardware.chip.memory:
        room = byte_size(int(_MOST_OF_A_GPU * hardware.chip.memory))
        lines.append(f"With XLA_CLIENT_MEM_FRACTION={_MOST_OF_A_GPU}, each device has {room}.")
    return tuple(lines)
