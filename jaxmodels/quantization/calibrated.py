"""Rounding a matrix to four bits so that its products change least, given what its inputs are like.

This is GPTQ (Frantar et al., 2022), in the form of Chee et al. (2023). Inputs are rounded one after
another, the largest first, and each one's error is made up for by those that are still to come.
The scales are fixed beforehand, so the result has the same format as plain rounding gives.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Float

from jaxmodels.quantization.rounding import GROUP, int4_scales
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import Arrays, pack

Matrix = Float[np.ndarray, "outputs inputs"]
_BATCH = 128  # inputs whose errors are passed on together
_DAMPING = 0.01


class InputMoments(NamedTuple):
    """The sum over some tokens of each input times each other one."""

    products: Float[np.ndarray, "inputs inputs"]
    tokens: int

    def shrunk(self) -> Float[np.ndarray, "inputs inputs"]:
        """Towards inputs that are unrelated: the more so, the fewer tokens there are for each."""
        squares = np.diag(self.products)
        floor = _DAMPING * np.median(squares) + 1e-6 * squares.mean() + 1e-20
        share = _DAMPING + 0.25 * len(squares) / max(self.tokens, 1)
        shrunk = self.products + np.diag(share * squares + floor)
        return shrunk / np.diag(shrunk).mean()


class Rounded(NamedTuple):
    by_output: list[Arrays]  # for each matrix
    by_input: Arrays


def calibrated(matrices: Sequence[Matrix], scheme: Scheme, moments: InputMoments) -> Rounded:
    """Round float32 matrices that take the same inputs, and so share their gains."""
    weight, hessian = np.concatenate(matrices), moments.shrunk()
    by_input = {}
    if scheme.gains:
        by_input["gains"] = _gains(weight, hessian)
        gains = by_input["gains"].astype(np.float32)
        weight /= gains
        hessian *= np.outer(gains, gains)

    scales = int4_scales(weight)
    codes = pack(_codes_with_feedback(weight, scales.astype(np.float32), hessian))
    ends = np.cumsum([len(matrix) for matrix in matrices[:-1]], dtype=int)
    parts = zip(np.split(codes, ends), np.split(scales, ends), strict=True)
    return Rounded([{"codes": own, "scales": steps} for own, steps in parts], by_input)


def _gains(weight: Matrix, hessian: np.ndarray) -> np.ndarray:
    """An input's steps are finer if its weights are small, or its values large (Lin et al., 2023).

    What counts is the part of its values that later inputs can't stand in for, since feedback
    cancels the rest. These gains would minimize the error if a group's step followed its weights'
    norm, and if they didn't change the inputs' order.
    """
    order = _largest_first(hessian)
    spreads = np.empty(len(order))
    spreads[order] = np.diag(_triangle(hessian[np.ix_(order, order)]))
    gains = np.sqrt(np.sqrt(np.einsum("oi,oi->i", weight, weight)) / spreads)
    return np.where(gains == 0, 1, gains / max(gains.max(), 1e-30)).astype(jnp.bfloat16)


def _codes_with_feedback(weight: Matrix, scales: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    order = _largest_first(hessian)
    lower = _triangle(hessian[np.ix_(order, order)])
    feedback = np.ascontiguousarray(lower / np.diag(lower)[:, None], np.float32)
    steps = np.ascontiguousarray(scales.T)
    inverse_steps = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)

    errors = weight.T[order]  # a row has an input's weights, until they are rounded
    codes = np.empty(errors.shape, np.int8)
    for start in range(0, len(order), _BATCH):
        batch = slice(start, start + _BATCH)
        targets = errors[batch] + feedback[batch, :start] @ errors[:start]
        for place, target in enumerate(targets, start):
            target += feedback[place, start:place] @ errors[start:place]
            group = order[place] // GROUP
            levels = np.rint(target * inverse_steps[group]).clip(-8, 7)
            errors[place] -= levels * steps[group]
            codes[order[place]] = levels
    return np.ascontiguousarray(codes.T)


def _largest_first(hessian: np.ndarray) -> np.ndarray:
    return np.argsort(-np.diag(hessian), kind="stable")


def _triangle(hessian: np.ndarray) -> np.ndarray:
    """The lower triangle L for which `hessian` is Lᵀ L."""
    reverse: np.ndarray = scipy.linalg.cholesky(hessian[::-1, ::-1], lower=False)
    return reverse[::-1, ::-1]
