"""`jm.verify`: a model on its mesh, held against transformers layer by layer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxmodels.analysis.verifying.checks import check_collectives, check_greedy, check_replicas
from jaxmodels.analysis.verifying.reference import open_reference, run_reference
from jaxmodels.analysis.verifying.result import Check, Verification
from jaxmodels.analysis.verifying.routing import Routing
from jaxmodels.errors import JaxModelsError, is_number, require_int
from jaxmodels.layers.experts import Experts
from jaxmodels.lora.adapt import lora_layers
from jaxmodels.modeling.base import Model, require_weights
from jaxmodels.modeling.checks import check_ids
from jaxmodels.modeling.decoder import CausalLM, context_length, require_language_head, without_head
from jaxmodels.modeling.summary import mesh_label
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.quantization.quantize import require_unquantized
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.parameters import find_nodes

# On SmolLM2, transformers' own bfloat16 is 0.26 from its float32. float16 has three more bits.
_TOLERANCES = {"float32": 2e-4, "float16": 0.06, "bfloat16": 0.5}
_IMAGES = "image encoder"
_HEADS = (
    *("pooler_output", "logits", "prediction_logits", "seq_relationship_logits"),
    *("start_logits", "end_logits"),
)


def verify(
    model: Model,
    reference: Any,
    input_ids: Sequence[int] | None = None,
    *,
    max_new_tokens: int = 16,
    tolerance: float | None = None,
    revision: str | None = None,
) -> Verification:
    """Run a model on its mesh beside transformers, and compare them. This needs torch.

    Args:
        model: From `jm.load`, or of your own architecture.
        reference: The hub name or folder that it came from, or a transformers model.
        input_ids: One row of tokens to run. By default, 32 random ones.
        max_new_tokens: How many greedy tokens to compare, for a language model.
        tolerance: For the relative errors. By default, one that suits the model's dtype.
        revision: Of `reference` on the hub.
    """
    require_weights(model)
    ids = check_request(model, input_ids, max_new_tokens, tolerance)
    tolerance = _TOLERANCES[model.dtype.name] if tolerance is None else tolerance
    reference = open_reference(reference, model, revision)
    batch = np.tile(ids, (model.layout.shards("batch"), 1))  # so that every copy is checked
    ours = _stages(vars(model(batch, output_hidden_states=True)))
    routing = Routing(getattr(model.config, "num_experts_per_tok", 0), tolerance)
    theirs = _stages(_run_beside(model, reference, routing, ids))
    # A head of theirs that we lack is no matter, and their heads don't pass the pooler's output on.
    names = [n for n in ours | theirs if n not in _HEADS or n in ours]
    names = [n for n in names if n != "pooler_output" or n in theirs]
    if any(n not in ours or n not in theirs or ours[n].shape[1:] != theirs[n].shape for n in names):
        raise JaxModelsError(
            "The reference has other sizes or another head than the model. Pass its source."
        )

    if isinstance(model, VisionLanguageModel):
        ours[_IMAGES], theirs[_IMAGES] = _image_tokens(model, reference, len(batch))
        names.insert(0, _IMAGES)
    errors = {name: _error(to_host(ours[name]), theirs[name]) for name in names}
    first = next((name for name, error in errors.items() if not error <= tolerance), None)
    within = f"at most {max(errors.values()):.1e}, within {tolerance:g}"
    checks = {
        "layers": Check(not first, f"{first} is the first over {tolerance:g}" if first else within),
        "replicas": check_replicas(model, ours),
        "collectives": check_collectives(model, batch),
    }
    if routing.choices:
        checks["routing"] = routing.check()
    if isinstance(model, CausalLM):
        run = partial(_run_beside, model, reference, routing)
        noise = np.abs(to_host(ours["logits"]) - theirs["logits"]).max() if not first else 0
        checks["greedy text"] = check_greedy(model, run, ids, max_new_tokens, noise)
    name = f"{type(model).__name__} in {model.dtype} on {mesh_label(model.mesh)}"
    return Verification(
        name=name, errors=errors, tolerance=tolerance, first_divergence=first, checks=checks
    )


def check_request(model: Model, input_ids: Any, max_new_tokens: int, tolerance: Any) -> list[int]:
    """The ids to run. This needs no weights."""
    require_unquantized(model, "verified", "Verify it unquantized, and compare the two by score.")
    if lora_layers(model):
        raise JaxModelsError(
            "transformers has no LoRA. Merge it, save that, and verify the result."
        )
    if not model.config.is_portable:
        raise JaxModelsError("transformers has no model like this one, so there is no reference.")
    if isinstance(model, CausalLM):
        require_language_head(model)
    require_int("max_new_tokens", max_new_tokens, 1)
    if not (tolerance is None or is_number(tolerance, 0)):
        raise JaxModelsError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    config = model.config
    room = context_length(model) - max_new_tokens * isinstance(model, CausalLM)
    if input_ids is None:
        input_ids = np.random.default_rng(0).integers(config.vocab_size, size=max(1, min(32, room)))
    (ids,) = np.asarray(check_ids(config, [input_ids])).tolist()
    if len(ids) > room:
        raise JaxModelsError(f"The prompt has {len(ids)} tokens, and there is room for {room}.")
    return ids


def _run_beside(model: Model, reference: Any, routing: Routing, ids: list[int]) -> dict[str, Any]:
    """The reference's outputs, with any near ties between experts broken as `model` breaks them."""
    if not find_nodes(model, Experts):
        return run_reference(reference, ids)
    batch = np.tile(ids, (model.layout.shards("batch"), 1))
    routed = without_head(model)(batch, output_router_logits=True).router_logits
    with routing.following(reference, [each[0] for each in to_host(routed)]):
        return run_reference(reference, ids)


def _image_tokens(model: VisionLanguageModel, reference: Any, copies: int) -> tuple[Any, Any]:
    """Ours and theirs, of a random tile. Theirs are what their first block reads in its places."""
    config = model.config
    shape = 1, 3, config.image_size, config.image_size
    tile = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    marks = [config.image_token_id] * config.tokens_per_image
    theirs = run_reference(reference, marks, pixel_values=tile[None])["hidden_states"][0]
    return model.embed_images(tile.repeat(copies, axis=0)), theirs


def _stages(outputs: dict[str, Any]) -> dict[str, Any]:
    first, *after = outputs["hidden_states"]
    heads = {name: outputs[name] for name in _HEADS if outputs.get(name) is not None}
    return {"embeddings": first} | {f"layers.{i}": x for i, x in enumerate(after)} | heads


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """For each token apart, since a few tokens of a language model are far larger than the rest."""
    sizes = np.linalg.norm(theirs, axis=-1)
    if theirs.shape[-1] < 8:  # a classifier's score may be near zero, and that is no fault
        sizes = np.maximum(sizes, 1)
    return float((np.linalg.norm(np.float32(ours) - theirs, axis=-1) / (sizes + 1e-30)).max())
