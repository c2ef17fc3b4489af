"""Refusing the uses in which a user's class would give wrong results."""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.head import Head
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.user_code.call import overrides_its_call
from jaxmodels.modeling.user_code.probe import Finding
from jaxmodels.sharding.layout import Layout


def require_no_override(model: Model) -> None:
    """For work that uses a model's head and the model under it, and not its call."""
    name, head = type(model).__name__, getattr(model, "head", None)
    if type(head) is not Head or not hasattr(head.table, "attend"):
        raise JaxModelsError(
            f"{name}'s head isn't one that generation and the loss can take apart. Make lm_head a "
            "jm.Embedding, and return super().head.replace(scale=..., softcap=...) from `head`."
        )
    if overrides_its_call(model):
        raise JaxModelsError(
            f"{name} overrides its call, and generation, training and scoring would miss the "
            "change. To scale or cap logits, return super().head.replace(scale=..., softcap=...) "
            "from the property `head`. Put other changes in the decoder or its blocks."
        )


def require_cacheable(findings: Sequence[Finding]) -> None:
    if mixer := _worst_mixer(findings):
        raise _mixing_error(
            mixer,
            "a cache holds only declared state, so it can't generate",
            "Mix them with jm.Attention, jm.CausalConvolution or a jm.SequenceState.",
        )
    for finding in findings:
        if finding.failure is not None:
            warnings.warn(
                f"Nothing has checked that {finding.class_name} mixes tokens only through declared "
                "state, so compare a call that has a cache with one that hasn't, or run jm.verify. "
                f"It couldn't be tried on made-up weights: {finding.failure:.200}",
                stacklevel=2,
            )
        if finding.loses_state:
            raise JaxModelsError(
                f"{finding.class_name} computes something else when it goes on from a cache. A "
                "function for SequenceState.advance must start from the state that it is given, "
                "and return that after each row's first chunk.lengths tokens. `scan` sees to both."
            )


def require_right_results(findings: Sequence[Finding], layout: Layout, inputs: Inputs) -> None:
    """Traced masks and positions can't be checked. For those there is `nan_for_wrong_rows`."""
    for finding in findings:
        if finding.reads_padding:
            raise JaxModelsError(
                f"This mesh pads an axis that it doesn't divide, and {finding.class_name}'s result "
                "depends on that padding, as a mean or a softmax across the axis does. Use "
                "jm.RMSNorm or jm.LayerNorm there, or a mesh that divides the axis."
            )
    if inputs.cache is not None:
        require_cacheable(findings)
    mixer = _worst_mixer(findings)
    if mixer is None:
        return
    if mixer.looks_ahead and layout.shards(("batch", "residual", "stage")) > 1:
        raise _mixing_error(mixer, "this mesh may cut up and pad rows", "Use a mesh with tp alone.")
    if inputs.attention_mask is not None and not inputs.has_padding_mask:
        raise _mixing_error(
            mixer, "a 4-D attention_mask can't hide tokens from it", "Leave it out."
        )

    is_wrong = _wrong_rows(findings, inputs)
    if is_wrong is None or isinstance(is_wrong, jax.core.Tracer) or not is_wrong.any():
        return
    if inputs.attention_mask is None:
        consequence = "the texts of a packed row would see each other"
        raise _mixing_error(mixer, consequence, "Don't pack them.")
    advice = "Pass one text at a time." if mixer.looks_ahead else "Pad only on the right."
    raise _mixing_error(mixer, "it would mix in the padding", advice)


def nan_for_wrong_rows(x: Hidden, findings: Sequence[Finding], inputs: Inputs) -> Hidden:
    """`x`, with NaN in each row that `require_right_results` would refuse if it could see it."""
    is_wrong = _wrong_rows(findings, inputs)
    return x if is_wrong is None else jnp.where(is_wrong[:, None, None], jnp.nan, x)


def _wrong_rows(findings: Sequence[Finding], inputs: Inputs) -> np.ndarray | jax.Array | None:
    """Whether a block would mix padding or another text into each row. None if none can."""
    mixer = _worst_mixer(findings)
    if mixer is None:
        return None
    if inputs.attention_mask is not None:
        is_real = inputs.attention_mask != 0
        if mixer.looks_ahead:
            return ~is_real.all(axis=1)
        follows_padding = ~is_real[:, :-1] & is_real[:, 1:]
        return follows_padding.any(axis=1)
    if inputs.position_ids is not None:
        return (inputs.position_ids[:, 1:] == 0).any(axis=1)
    return None


def _worst_mixer(findings: Sequence[Finding]) -> Finding | None:
    mixers = (finding for finding in findings if finding.mixes_tokens)
    return max(mixers, key=lambda finding: finding.looks_ahead, default=None)


def _mixing_error(mixer: Finding, consequence: str, advice: str) -> JaxModelsError:
    return JaxModelsError(
        f"{mixer.class_name} mixes tokens outside attention and declared state, as a plain "
        f"convolution along the sequence does, and {consequence}. {advice}"
    )
