"""`jm.verify`: a model on its mesh, held against transformers layer by layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmodels.analysis.analyze import analyze
from jaxmodels.analysis.reference import open_reference, run_reference
from jaxmodels.display import Displayed, Table, byte_size
from jaxmodels.errors import JaxModelsError, is_number, require_int
from jaxmodels.inference.generator import Generator
from jaxmodels.models.base import Model, require_weights
from jaxmodels.models.checks import check_ids
from jaxmodels.models.decoder import CausalLM
from jaxmodels.models.lora import lora_layers
from jaxmodels.models.quantizing import require_unquantized
from jaxmodels.models.summary import mesh_label
from jaxmodels.sharding.hosts import to_host

_TOLERANCES = {"float32": 2e-4, "float16": 0.03, "bfloat16": 0.2}
_HEADS = (
    *("pooler_output", "logits", "prediction_logits", "seq_relationship_logits"),
    *("start_logits", "end_logits"),
)


class Check(NamedTuple):
    passed: bool
    detail: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Displayed):
    """What `jm.verify` found. It is true if every check passed.

    Attributes:
        name: The model, its dtype and its mesh.
        errors: After each layer and for each output, the largest relative error of any token.
        tolerance: The most that those may be.
        first_divergence: The first that is over it, or None.
        checks: Whether each `passed`, with a `detail`: "layers", "replicas", "collectives" and,
            for a language model, "greedy text".
    """

    name: str
    errors: dict[str, float]
    tolerance: float
    first_divergence: str | None
    checks: dict[str, Check]

    @property
    def passed(self) -> bool:
        """Whether every check did."""
        return all(check.passed for check in self.checks.values())

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """Dicts and numbers, ready for JSON. An error that isn't finite is None."""
        errors = {name: e if np.isfinite(e) else None for name, e in self.errors.items()}
        checks = {name: check._asdict() for name, check in self.checks.items()}
        return asdict(self) | {"errors": errors, "checks": checks, "passed": self.passed}

    def _tables(self) -> list[Table]:
        errors = [
            (name, f"{error:.1e}", "<- diverges here" * (name == self.first_divergence))
            for name, error in self.errors.items()
        ]
        checks = [(n, "ok" if c.passed else "FAILED", c.detail) for n, c in self.checks.items()]
        return [
            Table(f"{self.name}, against transformers", ("after", "relative error", ""), errors),
            Table("Passed" if self.passed else "FAILED", (), checks),
        ]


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
    theirs = _stages(run_reference(reference, ids))
    names = [n for n in ours | theirs if n not in _HEADS or (n in ours and n in theirs)]
    if any(n not in ours or n not in theirs or ours[n].shape[1:] != theirs[n].shape for n in names):
        raise JaxModelsError(
            "The reference has other sizes than the model. Pass the model's source."
        )

    errors = {name: _error(to_host(ours[name]), theirs[name]) for name in names}
    first = next((name for name, error in errors.items() if not error <= tolerance), None)
    within = f"at most {max(errors.values()):.1e}, within {tolerance:g}"
    checks = {
        "layers": Check(not first, f"{first} is the first over {tolerance:g}" if first else within),
        "replicas": _replicas(ours),
        "collectives": _collectives(model, batch),
    }
    if isinstance(model, CausalLM):
        noise = np.abs(to_host(ours["logits"]) - theirs["logits"]).max() if not first else 0
        checks["greedy text"] = _greedy(model, reference, ids, max_new_tokens, noise)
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
        raise JaxModelsError(
            "transformers has neither MAGMA nor adapters, so there is no reference."
        )
    require_int("max_new_tokens", max_new_tokens, 1)
    if not (tolerance is None or is_number(tolerance, 0)):
        raise JaxModelsError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    config = model.config
    room = config.max_position_embeddings - max_new_tokens * isinstance(model, CausalLM)
    if input_ids is None:
        input_ids = np.random.default_rng(0).integers(config.vocab_size, size=max(1, min(32, room)))
    (ids,) = np.asarray(check_ids(config, [input_ids])).tolist()
    if len(ids) > room:
        raise JaxModelsError(f"The prompt has {len(ids)} tokens, and there is room for {room}.")
    return ids


def _stages(outputs: dict[str, Any]) -> dict[str, Any]:
    first, *after = outputs["hidden_states"]
    heads = {name: outputs[name] for name in _HEADS if outputs.get(name) is not None}
    return {"embeddings": first} | {f"layers.{i}": x for i, x in enumerate(after)} | heads


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """For each token apart, since a few tokens of a Llama are far larger than the rest."""
    sizes = np.linalg.norm(theirs, axis=-1)
    if theirs.shape[-1] < 8:  # a classifier's score may be near zero, and that is no fault
        sizes = np.maximum(sizes, 1)
    return float((np.linalg.norm(np.float32(ours) - theirs, axis=-1) / (sizes + 1e-30)).max())


def _replicas(stages: dict[str, jax.Array]) -> Check:
    """Every copy of the batch has the same row, so only the other axes tell shards apart."""
    for name, array in stages.items():
        copies = defaultdict(set)
        for shard in array.addressable_shards:
            copies[str(shard.index[1:])].add(np.asarray(shard.data).tobytes())
        if any(len(each) > 1 for each in copies.values()):
            return Check(False, f"the devices' copies differ, first after {name}")
    count = len(array.addressable_shards)
    return Check(True, f"bit-identical on {count} devices" if count > 1 else "there is one device")


def _collectives(model: Any, batch: np.ndarray) -> Check:
    config = model.config
    report = analyze(lambda model, ids: model(ids).last_hidden_state, model, batch)
    is_split = model.mesh is not None and model.mesh.size > len(batch)
    sums = (1 + config.num_hidden_layers * config.sums_in_a_block) * is_split
    allowed = sums * batch.shape[1] * config.hidden_size * 4  # a CPU sends float32 for any dtype
    count = sum(each.count or 1 for each in report.collectives)
    sent = sum((each.count or 1) * each.bytes for each in report.collectives)
    if others := {each.kind for each in report.collectives} - {"all-reduce"}:
        return Check(False, f"{' and '.join(sorted(others))}, where only all-reduces are needed")
    detail = (
        f"{count} all-reduces of {byte_size(sent)}; the budget is {sums} of {byte_size(allowed)}"
    )
    return Check(count <= sums and sent <= allowed, detail)


def _greedy(model: CausalLM, reference: Any, ids: list[int], count: int, noise: float) -> Check:
    """The reference reads our text, and at each token says which it would have chosen."""
    plain = {"temperature": 0, "repetition_penalty": 1, "eos_token_id": [], "stop_strings": []}
    try:
        (result,) = Generator(model).generate([ids], max_new_tokens=count, **plain)
    except JaxModelsError as error:
        return Check(False, str(error))
    logits = run_reference(reference, ids + result.token_ids[:-1])["logits"][-count:]
    behind = logits.max(axis=1) - logits[np.arange(count), result.token_ids]
    if (behind > 2 * noise).any():
        return Check(False, f"token {np.argmax(behind > 2 * noise) + 1} of {count} differs")
    if ties := np.count_nonzero(behind):
        return Check(True, f"{count - ties} of {count} tokens agree, and rounding decides the rest")
    return Check(True, f"all {count} tokens agree")
