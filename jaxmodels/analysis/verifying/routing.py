"""Telling a near tie in a router from a fault.

Where two experts score almost the same, rounding decides between them, and all that follows then
differs by far more than rounding. So at such a tie the reference is made to choose as we did, and
the later layers are still compared. Any other difference is left to show.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from jaxmodels.analysis.verifying.reference import editing_routers
from jaxmodels.analysis.verifying.result import Check


class Routing:
    """What was found at each router, by its number among those of the model."""

    def __init__(self, top_k: int, tolerance: float) -> None:
        self.top_k, self.tolerance = top_k, tolerance
        self.choices = 0
        self.ties = 0
        self.faults: list[int] = []

    def following(self, reference: Any, ours: Sequence[np.ndarray]) -> AbstractContextManager:
        """Within it, `reference` breaks near ties as `ours` do: (seq, experts) for each router."""
        edits = [partial(self._break_ties, number, logits) for number, logits in enumerate(ours)]
        return editing_routers(reference, edits)

    def check(self) -> Check:
        if self.faults:
            return Check(False, f"router {self.faults[0]} chooses other experts, and not at a tie")
        if self.ties:
            detail = f"{self.ties} of {self.choices} choices are near ties"
            return Check(True, f"{detail}, where the reference followed ours")
        return Check(True, f"all {self.choices} choices agree")

    def _break_ties(self, number: int, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        """The logits of their router `number`, with ours in their place at each near tie."""
        chosen = [np.sort(np.argsort(-x, kind="stable")[:, : self.top_k]) for x in (ours, theirs)]
        differs = (chosen[0] != chosen[1]).any(axis=1)
        error = np.linalg.norm(ours - theirs, axis=1)
        is_tie = differs & (error <= self.tolerance * np.linalg.norm(theirs, axis=1))
        self.choices += len(ours)
        self.ties += int(is_tie.sum())
        self.faults += [number] * (differs & ~is_tie).sum()
        # A margin, so that the rounding of their softmax can't undo it.
        margin = np.zeros(ours.shape)
        np.put_along_axis(margin, chosen[0], 2e-6 * (1 + np.abs(ours).max(1, keepdims=True)), 1)
        return np.where(is_tie[:, None], ours + margin, theirs)
