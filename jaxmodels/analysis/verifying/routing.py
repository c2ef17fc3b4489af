"""Telling a near tie in a router from a fault.

Where two experts score almost the same, rounding decides between them, and all that follows then
differs by far more than rounding. So at such a tie the reference is made to choose as we did, and
the later layers are still compared. Any other difference is left to show.
"""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.analysis.verifying.reference import (
    ReferenceOutput,
    Route,
    Routing,
    run_reference,
    steering_routers,
)
from jaxmodels.analysis.verifying.result import Check
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.experts import Experts
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import without_head
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.parameters import find_nodes

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class FollowingReference:
    """A `reference` that breaks near ties between experts as `model` does, and counts them."""

    def __init__(self, reference: "PreTrainedModel", model: Model, tolerance: float) -> None:
        self.reference = reference
        self.model = model
        self.tolerance = tolerance
        self.choices = 0
        self.ties = 0
        self.first_faulty_router: int | None = None

    def __call__(self, ids: list[int]) -> ReferenceOutput:
        if not find_nodes(self.model, Experts):
            return run_reference(self.reference, ids)
        batch = np.tile(ids, (self.model.layout.shards("batch"), 1))
        output = without_head(self.model)(batch, output_router_logits=True)
        routed = zip(to_host(output.router_logits), to_host(output.chosen_experts), strict=True)
        steerings = [
            partial(self._break_ties, router, logits[0], chosen[0])
            for router, (logits, chosen) in enumerate(routed)
        ]
        with steering_routers(self.reference, steerings):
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

    def _break_ties(
        self, router: int, logits: np.ndarray, chosen: np.ndarray, route: Route
    ) -> Routing:
        """A tie is where the logits agree, and the reference makes our choice when it has ours.

        So this needn't know how a router chooses, and it catches a wrong bias or wrong groups.
        """

        def differs(routing: Routing) -> np.ndarray:
            return (np.sort(routing.chosen) != np.sort(chosen)).any(axis=1)

        expected = routing = route(None)
        if expected.logits.shape != logits.shape or expected.chosen.shape != chosen.shape:
            raise JaxModelsError("The reference has other experts than the model. Pass its source.")
        error = np.linalg.norm(logits - expected.logits, axis=1)
        is_near = error <= self.tolerance * np.linalg.norm(expected.logits, axis=1)
        may_be_tie = differs(expected) & is_near
        if may_be_tie.any():
            # Our choices get a margin, so that the rounding of the reference can't undo them.
            margins = np.zeros(logits.shape)
            margin = 2e-6 * (1 + np.abs(logits).max(axis=1, keepdims=True))
            np.put_along_axis(margins, chosen, margin, axis=1)
            routing = route(np.where(may_be_tie[:, None], logits + margins, expected.logits))

        self.choices += len(logits)
        self.ties += int((may_be_tie & ~differs(routing)).sum())
        if self.first_faulty_router is None and differs(routing).any():
            self.first_faulty_router = router
        return routing
