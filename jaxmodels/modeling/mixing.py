"""Refusing the calls in which a user's block would give wrong results, from what a probe found."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.probing import Finding
from jaxmodels.sharding.layout import Layout


def require_cacheable(findings: Sequence[Finding]) -> None:
    if mixer := _worst_mixer(findings):
        raise _refusal(
            mixer,
            "a cache holds only what jm.Attention needs, so it can't generate",
            "Call the model on the whole text for each new token.",
        )


def require_right_results(findings: Sequence[Finding], layout: Layout, inputs: Inputs) -> None:
    """Traced masks and positions can't be checked. For those there is `wrong_rows`."""
    for finding in findings:
        if finding.reads_padding:
            raise JaxModelsError(
                f"This mesh pads an axis that it doesn't divide, and {finding.class_name}'s result "
                "depends on that padding, as a mean or a softmax across the axis does. Use "
                "jm.RMSNorm or jm.LayerNorm there, or a mesh that divides the axis."
            )
    if not (mixer := _worst_mixer(findings)):
        return
    if inputs.cache is not None:
        require_cacheable(findings)
    if mixer.looks_ahead and layout.shards(("batch", "residual", "stage")) > 1:
        raise _refusal(mixer, "this mesh may cut up and pad rows", "Use a mesh with tp alone.")
    if inputs.attention_mask is not None and inputs.attention_mask.ndim == 4:
        raise _refusal(mixer, "a 4-D attention_mask can't hide tokens from that", "Leave it out.")
    rows = wrong_rows(findings, inputs)
    if rows is None or isinstance(rows, jax.core.Tracer) or not rows.any():
        return
    if inputs.attention_mask is None:
        raise _refusal(mixer, "the texts of a packed row would see each other", "Don't pack them.")
    advice = "Pass one text at a time." if mixer.looks_ahead else "Pad only on the right."
    raise _refusal(mixer, "it would mix in the padding", advice)


def wrong_rows(findings: Sequence[Finding], inputs: Inputs) -> np.ndarray | jax.Array | None:
    """Whether a block would mix padding or another text into each row. None if none can."""
    if not (mixer := _worst_mixer(findings)):
        return None
    if inputs.attention_mask is not None:
        is_real = inputs.attention_mask != 0
        is_seen_padding = ~is_real if mixer.looks_ahead else ~is_real[:, :-1] & is_real[:, 1:]
        return is_seen_padding.any(axis=1)
    if inputs.position_ids is not None:
        return (inputs.position_ids[:, 1:] == 0).any(axis=1)
    return None


def _worst_mixer(findings: Sequence[Finding]) -> Finding | None:
    mixers = (finding for finding in findings if finding.mixes_tokens)
    return max(mixers, key=lambda finding: finding.looks_ahead, default=None)


def _refusal(mixer: Finding, consequence: str, advice: str) -> JaxModelsError:
    return JaxModelsError(
        f"{mixer.class_name} mixes tokens outside jm.Attention, as a convolution along the "
        f"sequence does, and {consequence}. {advice}"
    )
