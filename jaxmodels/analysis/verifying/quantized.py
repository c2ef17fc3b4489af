"""Verifying a quantized model, in two steps that each have a tight bound.

Its decoded weights must be the reference's, within what rounding does. The reference then gets
those weights, so that the layers must agree as closely as those of any other model.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from jaxmodels.analysis.verifying.reference import with_weights_of
from jaxmodels.analysis.verifying.result import Check
from jaxmodels.modeling.base import M, Model
from jaxmodels.quantization.format import Quantized
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.sharding.parameters import map_nodes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# By the bits of a code: a few times the relative error of rounding a normally distributed matrix.
_WEIGHT_TOLERANCES = {8: 0.08, 4: 0.3}


def rounded_reference(
    model: Model, reference: "PreTrainedModel"
) -> tuple["PreTrainedModel", Check]:
    """`reference` with the weights of the quantized `model`, and how those compare with its own."""
    schemes = schemes_of(model).values()
    tolerance = max(_WEIGHT_TOLERANCES[scheme.bits] for scheme in schemes)
    reweighted, errors = with_weights_of(model, reference)
    wrong = [name for name, error in errors.items() if not error <= tolerance]
    if wrong:
        detail = f"{wrong[0]} is off by {errors[wrong[0]]:.1e}, which is over {tolerance:g}"
        return reweighted, Check(False, detail)
    detail = (
        f"at most {max(errors.values()):.1e}, within {tolerance:g}; the reference then has ours"
    )
    if any(scheme.activations for scheme in schemes):
        detail += ", and neither rounds its activations"
    return reweighted, Check(True, detail)


def without_rounded_activations(model: M) -> M:
    """The last bit of an activation can decide its code, so no two programs agree on all."""

    def plain_inputs(_: str, weight: Quantized) -> Quantized:
        scheme = replace(weight.scheme, activations=None)
        return weight.replace(shards=replace(weight.shards, scheme=scheme))

    return map_nodes(plain_inputs, model, Quantized)
