"""The plan for one mesh: exact resident bytes, with estimates of activations, traffic and speed."""

from dataclasses import replace

from jaxmodels.planning.activations import activation_bytes
from jaxmodels.planning.communication import traffic
from jaxmodels.planning.hardware import Hardware
from jaxmodels.planning.resident import resident_bytes
from jaxmodels.planning.result import Plan
from jaxmodels.planning.roofline import step_seconds, tokens_in_a_step
from jaxmodels.planning.sizes import ModelSizes
from jaxmodels.planning.sources import ModelSpec
from jaxmodels.planning.workload import Workload


def estimate(
    spec: ModelSpec, work: Workload, memory: int | None, hardware: Hardware | None
) -> Plan:
    """With `memory` it says whether the workload fits, and with `hardware` how fast it can go."""
    model, sample = work.shallow_model(spec)
    resident = resident_bytes(model, sample, work)
    sizes = ModelSizes.of(model, sample, work)
    on_a_tpu = hardware is not None and hardware.chip.platform == "tpu"
    activations = activation_bytes(sizes, resident.gradients, has_grouped_matmul=on_a_tpu)
    total = resident.weights + resident.cache + resident.gradients + resident.optimizer_state
    total += activations
    tokens = work.rows_on_a_device * work.length_on_a_device
    plan = Plan(
        name=spec.name,
        options=dict(work.options),
        weights=resident.weights,
        cache=resident.cache,
        gradients=resident.gradients,
        optimizer_state=resident.optimizer_state,
        activations=activations,
        total=total,
        padding=resident.padding,
        communication=round(sum(traffic(sizes, tokens)) / tokens),
        idle_share=sizes.step_schedule.idle_share,
        memory=memory,
        fits=None if memory is None else total <= memory,
    )
    if hardware is None:
        return plan
    seconds = step_seconds(sizes, resident, hardware.chip)
    slowest = max(seconds, key=lambda resource: seconds[resource])
    return replace(
        plan,
        hardware=hardware.name,
        tokens_per_second=tokens_in_a_step(sizes) / seconds[slowest],
        bound_by=slowest,
        step_seconds=seconds,
    )
