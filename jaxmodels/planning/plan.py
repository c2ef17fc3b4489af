"""`jm.plan`: what each device will hold, whether that fits, and what to change if it doesn't.

It settles the options, makes an `estimate` for each mesh that is in question, and ranks those.
"""

import math
from dataclasses import replace
from functools import cache

import optax
from jax.typing import DTypeLike

from jaxmodels.checkpoints.loading import chosen_dtype
from jaxmodels.display import byte_size, parse_size
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.modeling.abstract import build_abstract
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.memory_advice import Options, advice
from jaxmodels.modeling.sizing import sample_layers
from jaxmodels.modeling.user_code.refusals import require_no_override
from jaxmodels.planning.compiling import compiled_total
from jaxmodels.planning.estimate import estimate
from jaxmodels.planning.hardware import MOST_DEVICES, Hardware, parse_hardware
from jaxmodels.planning.meshes import MeshSizes, candidate_meshes, mesh_of, roomier_meshes
from jaxmodels.planning.result import Plan, rounded_speed
from jaxmodels.planning.sources import ModelSpec, PlanSource, model_spec
from jaxmodels.planning.workload import Workload
from jaxmodels.quantization.quantize import quantization_of

_DEFAULT_LENGTH = 2048
_MOST_OF_A_GPU = 0.9  # that we advise giving JAX. CUDA and NCCL need memory outside its pool


def plan(
    source: PlanSource,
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
    optimizer: optax.GradientTransformation | None = None,
    num_generations: int | None = None,
    beta: float = 0.0,
    revision: str | None = None,
) -> Plan:
    """Work out what each device will hold and how fast it can go, without weights or devices.

    Args:
        source: A built-in name such as "llama-3-70b", a hub name, a folder, a config.json, one of
            our configs, or a model, whose mesh, dtype and quantization are then the defaults.
        tp: Devices to split the model over. By default, 1.
        dp: Replicas to split a batch over. By default, 1.
        fsdp: Devices to split both a batch and the stored weights over. By default, 1.
        ep: Devices to split both a batch and the experts over. By default, 1.
        cp: Devices to split each row's tokens over. By default, 1.
        pp: Stages to divide the blocks among. By default, 1.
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
        optimizer: One of optax's. By default, AdamW.
        num_generations: Plan for `jm.finetune` with rewards, which samples this many completions
            for each of `batch_size` prompts. Its cache and its gradients take turns.
        beta: With those, the KL term's weight. Above 0, a reference model is kept too.
        revision: A branch, tag or commit on the hub.
    """
    given = {"tp": tp, "dp": dp, "fsdp": fsdp, "ep": ep, "cp": cp, "pp": pp}
    mesh = {axis: size for axis, size in given.items() if size is not None}
    machine = None if hardware is None else parse_hardware(hardware)
    _check_devices(mesh, machine, devices, memory)
    _check_compile(compile, machine, num_generations)
    if machine is None:
        limit = _memory_limit(memory)
    else:
        devices, limit = machine.devices, machine.chip.usable_memory
    if isinstance(source, Model):
        quantize = quantize or quantization_of(source)
        if not mesh and devices is None:
            mesh = mesh_of(source)
            sequence_parallel |= source.layout.shards("residual") > mesh["cp"]
    if batch_size is None:
        batch_size = 8 if train else 1

    asked_dtype = chosen_dtype(dtype)
    spec = model_spec(source, revision)
    work = Workload(  # on one device, so far
        batch_size=batch_size,
        sequence_length=_checked_length(spec, sequence_length),
        dtype=_default_dtype(spec, train) if asked_dtype is None else asked_dtype.name,
        quantize=quantize,
        train=train,
        lora_rank=lora_rank,
        accumulate=accumulate,
        rematerialize=rematerialize,
        optimizer=optimizer,
        num_generations=num_generations,
        beta=beta,
    )
    meshes = [mesh] if mesh else candidate_meshes(spec, work, devices or 1)
    placements = [{**sizes, "sequence_parallel": sequence_parallel} for sizes in meshes]
    best, *alternatives = _ranked_plans(spec, work, placements, limit, machine)

    work = work.with_options(best.options)
    if compile and machine is not None:
        compiled = compiled_total(spec, work, machine.name)
        best = replace(best, compiled_total=compiled, fits=compiled <= machine.chip.usable_memory)
    if best.fits is False:
        best = replace(best, advice=_advice(spec, work, best, machine, devices or work.devices))
    return replace(best, alternatives=tuple(alternatives))


def _check_devices(
    mesh: MeshSizes, hardware: Hardware | None, devices: int | None, memory: int | str | None
) -> None:
    for axis, size in mesh.items():
        require_int(axis, size, 1, limit=MOST_DEVICES)
    if hardware is not None:
        _check_hardware(mesh, hardware, devices, memory)
    elif devices is not None:
        require_int("devices", devices, 1, limit=MOST_DEVICES)
        if mesh:
            raise JaxModelsError(
                "Give devices to compare meshes, or sizes such as tp and dp to plan one."
            )


def _check_hardware(
    mesh: MeshSizes, hardware: Hardware, devices: int | None, memory: int | str | None
) -> None:
    if devices is not None or memory is not None:
        extra = "memory" if devices is None else "devices"
        raise JaxModelsError(f"{hardware.name} gives both devices and memory. Leave out {extra}.")
    needed = math.prod(mesh.values())
    if needed > hardware.devices:
        asked = " and ".join(f"{axis}={size}" for axis, size in mesh.items())
        raise JaxModelsError(
            f"A mesh with {asked} needs {needed} devices, and {hardware.name} has "
            f"{hardware.devices}. Leave the mesh out to compare those that it can have."
        )


def _check_compile(compile: bool, hardware: Hardware | None, num_generations: int | None) -> None:
    if not isinstance(compile, bool):
        raise JaxModelsError(f"compile must be True or False, not {compile!r}.")
    if compile and hardware is None:
        raise JaxModelsError('compile needs hardware to compile for, such as "h100x8".')
    if compile and num_generations is not None:
        raise JaxModelsError(
            "compile asks about one program, and with num_generations two take turns. Leave it out."
        )


def _memory_limit(memory: int | str | None) -> int | None:
    if memory is None:
        return None
    limit = parse_size("memory", memory)
    if limit < 4096:
        raise JaxModelsError(f'memory={memory} would be {limit} bytes. Give a unit, as in "24GiB".')
    return limit


def _default_dtype(spec: ModelSpec, train: str | None) -> str:
    if train and spec.dtype == "float16":
        return "bfloat16"
    return spec.dtype or "float32"


def _checked_length(spec: ModelSpec, length: int | None) -> int:
    model = build_abstract(spec.model_class, sample_layers(spec.model_class, spec.config).config)
    if hasattr(model, "head"):
        require_no_override(model)
    longest = context_length(model)
    if length is None:
        return min(_DEFAULT_LENGTH, longest)
    require_int("sequence_length", length, 1)
    if length > longest:
        raise JaxModelsError(f"{spec.name} takes at most {longest} tokens. Plan for fewer.")
    return length


def _ranked_plans(
    spec: ModelSpec,
    work: Workload,
    placements: list[dict[str, int]],
    memory: int | None,
    hardware: Hardware | None,
) -> list[Plan]:
    """A mesh that doesn't suit the model or the options is left out, unless none does."""
    plans, refusals = [], []
    for placement in placements:
        try:
            plans.append(estimate(spec, work.with_options(placement), memory, hardware))
        except JaxModelsError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return sorted(plans, key=_rank)


def _rank(plan: Plan) -> tuple[float, ...]:
    """Those that fit come first, by speed or else by what they waste. The rest come by size."""
    if plan.fits is False:
        return 1, plan.total
    if plan.step_seconds is not None:  # traffic is never wholly hidden, so it breaks a tie
        return 0, -rounded_speed(plan), plan.step_seconds["links"]
    options = plan.options
    replicas = options["dp"] * options["fsdp"] * options["ep"]
    rows = options["batch_size"] * options.get("num_generations", 1)
    idle_rows = -rows % (replicas * options["accumulate"])
    return 0, idle_rows, plan.idle_share, plan.communication / (replicas * options["cp"])


def _advice(
    spec: ModelSpec, work: Workload, plan: Plan, hardware: Hardware | None, devices: int
) -> tuple[str, ...]:
    """For a `plan` that doesn't fit. No mesh that it advises has more than `devices`."""
    assert plan.memory is not None
    needed = plan.compiled_total or plan.total
    # What the compiler found beyond the estimate is assumed to stay.
    surplus = max(0, needed - plan.total)

    @cache
    def estimated_total(changed: Workload) -> int:
        return estimate(spec, changed, None, hardware).total

    def needs(options: Options) -> int:
        return estimated_total(work.with_options(options)) + surplus

    lines = advice(plan.options, needs, plan.memory, roomier_meshes(work, devices))
    if hardware is not None and plan.memory < needed <= _MOST_OF_A_GPU * hardware.chip.memory:
        room = byte_size(int(_MOST_OF_A_GPU * hardware.chip.memory))
        lines.append(f"With XLA_CLIENT_MEM_FRACTION={_MOST_OF_A_GPU}, each device has {room}.")
    return tuple(lines)
