"""Telling a near tie in a router from a fault.

Where two experts score almost the same, rounding decides between them, and all that follows then
differs by far more than rounding. So at such a tie the reference is made to choose as we did, and
the later layers are still compared. Any other difference is left to show.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.analysis.experts import experts_in_order
from jaxmodels.analysis.verifying.reference import ReferenceOutput, editing_routers, run_reference
from jaxmodels.analysis.verifying.result import Check
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import without_head
from jaxmodels.sharding.hosts import to_host

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class FollowingReference:
    """A `reference` that breaks near ties between experts as `model` does, and counts them."""

    def __init__(self, reference: "PreTrainedModel", model: Model, tolerance: float) -> None:
        self.reference = reference
        self.model = model
        self.tolerance = tolerance
        self.top_ks = [experts.top_k for experts in experts_in_order(model)]
        self.choices = 0
        self.ties = 0
        self.first_faulty_router: int | None = None

    def __call__(self, ids: list[int]) -> ReferenceOutput:
        if not self.top_ks:
            return run_reference(self.reference, ids)
        batch = np.tile(ids, (self.model.layout.shards("batch"), 1))
        output = without_head(self.model)(batch, output_router_logits=True)
        edits = [
            partial(self._break_ties, router, logits[0])
            for router, logits in enumerate(to_host(output.router_logits))
        ]
        with editing_routers(self.reference, edits):
            return run_reference(self.reference, ids)

    def check(self) -> Check:
        """Of all the choices that it has made so far."""
        if self.first_faulty_router is not None:
            router = self.first_faulty_router
            return Check(False, f"router {router} chooses other experts, and not at a tie")
        if self.ties:
            detail = f"{self.ties} of {self.choices} choices are near ties"
            return Check(True, f"{detail}, where the reference followed ours")
        return Check(True, f"all {self.choices} choices agree")

    def _break_ties(self, router: int, logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """The reference's `expected` logits, with our `logits` in their place at each near tie."""
        top_k = self.top_ks[router]
        chosen = _top_experts(logits, top_k)
        differs = (chosen != _top_experts(expected, top_k)).any(axis=1)
        error = np.linalg.norm(logits - expected, axis=1)
        is_tie = differs & (error <= self.tolerance * np.linalg.norm(expected, axis=1))

        self.choices += len(logits)
        self.ties += int(is_tie.sum())
        if self.first_faulty_router is None and (differs & ~is_tie).any():
            self.first_faulty_router = router

        # Our choices get a margin, so that the rounding of the reference's softmax can't undo them.
        margins = np.zeros(logits.shape)
        margin = 2e-6 * (1 + np.abs(logits).max(axis=1, keepdims=True))
        np.put_along_axis(margins, chosen, margin, axis=1)
        return np.where(is_tie[:, None], logits + margins, expected)


def _top_experts(logits: np.ndarray, top_k: int) -> np.ndarray:
    """For each token, in the order of their numbers."""
    return np.sort(np.argsort(-logits, kind="stable")[:, :top_k])
