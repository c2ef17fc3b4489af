"""The plan for one mesh: exact resident bytes, with estimates of activations, traffic and speed."""

from dataclasses import replace

from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.planning.activations import activation_bytes
from jaxmodels.planning.communication import traffic
from jaxmodels.planning.encoders import EncoderCosts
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
    if work.num_generations:
        return _estimate_with_rollouts(spec, work, memory, hardware)
    model, sample = work.shallow_model(spec)
    resident = resident_bytes(model, sample, work)
    sizes = ModelSizes.of(model, sample, work)
    on_a_tpu = hardware is not None and hardware.chip.platform == "tpu"
    activations = activation_bytes(sizes, resident.gradients, has_grouped_matmul=on_a_tpu)
    encoder = EncoderCosts.of(model, sample, sizes) if isinstance(model, EncoderDecoder) else None
    if encoder is not None:
        activations = encoder.activations(activations)
    total = resident.weights + resident.cache + resident.gradients + resident.optimizer_state
    total += activations
    tokens = work.rows_on_a_device * work.length_on_a_device
    sent = sum(traffic(sizes, tokens)) + (0 if encoder is None else encoder.sent())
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
        communication=round(sent / tokens),
        idle_share=sizes.step_schedule.idle_share,
        memory=memory,
        fits=None if memory is None else total <= memory,
    )
    if hardware is None:
        return plan
    seconds = step_seconds(sizes, resident, hardware.chip)
    if encoder is not None:
        seconds = encoder.added_to(seconds, hardware.chip)
    slowest = max(seconds, key=lambda resource: seconds[resource])
    return replace(
        plan,
        hardware=hardware.name,
        tokens_per_second=tokens_in_a_step(sizes) / seconds[slowest],
        bound_by=slowest,
        step_seconds=seconds,
    )


def _estimate_with_rollouts(
    spec: ModelSpec, work: Workload, memory: int | None, hardware: Hardware | None
) -> Plan:
    """Sampling and learning take turns on the same weights, so the larger of the two counts."""
    if not issubclass(spec.model_class, CausalLM) or issubclass(spec.model_class, EncoderDecoder):
        raise JaxModelsError(
            f"num_generations is for a causal language model, and {spec.name} isn't one."
        )
    sampling = estimate(spec, work.sampling, None, hardware)
    learning = estimate(spec, work.learning, None, hardware)
    weights = learning.weights
    if work.beta and work.train != "lora":
        # The reference is the model as it was loaded, which for training is in float32.
        weights += learning.gradients
    in_turns = max(sampling.cache + sampling.activations, learning.gradients + learning.activations)
    total = weights + learning.optimizer_state + in_turns
    plan = replace(
        learning,
        options=dict(work.options),
        weights=weights,
        cache=sampling.cache,
        total=total,
        memory=memory,
        fits=None if memory is None else total <= memory,
    )
    if sampling.step_seconds is None or learning.step_seconds is None:
        return plan

    # As if every token were sampled, by decode steps whose cache is full.
    steps = work.sequence_length
    decoding, updating = sampling.step_seconds, learning.step_seconds
    seconds = {name: steps * decoding[name] + updating[name] for name in updating}
    whole = steps * max(decoding.values()) + max(updating.values())
    return replace(
        plan,
        tokens_per_second=work.sampling.batch_size * steps / whole,
        bound_by=max(seconds, key=lambda resource: seconds[resource]),
        step_seconds=seconds,
    )
