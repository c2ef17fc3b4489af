"""Running a checkpoint in transformers. This is the one module that imports torch."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import numpy as np

from jaxmodels.checkpoints.folder import local_folder
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.registry import architecture


def require_torch() -> None:
    if find_spec("torch") is None:
        raise JaxModelsError(
            "Verifying runs transformers on torch, which isn't installed: pip install torch"
        )


def open_reference(source: Any, model: Model, revision: str | None) -> Any:
    """transformers' model of the same class, in float32. A live one is taken as it is."""
    require_torch()
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Model) or not hasattr(source, "state_dict"):
            kind = type(source).__name__
            raise JaxModelsError(
                f"Expected a name, a folder or a transformers model, not a {kind}."
            )
        if revision is not None:
            raise JaxModelsError("Only hub models have a revision, and this one is in memory.")
        if source.training or source.dtype.itemsize < 4:
            raise JaxModelsError("The reference must be exact: pass reference.float().eval().")
        return source
    import transformers

    name = architecture(model)
    if (cls := getattr(transformers, name, None)) is None:
        raise JaxModelsError(
            f"transformers has no {name}. Open the reference yourself, and pass that."
        )
    # Its fused attention may leave out a soft cap.
    plain = {"attn_implementation": "eager"}
    if hasattr(model.config, "num_experts"):  # and its grouped matmul refuses some widths
        plain["experts_implementation"] = "eager"
    with local_folder(source) as location:
        try:
            config = transformers.AutoConfig.from_pretrained(location, revision=revision)
            if config.model_type != model.config.model_type:
                raise ValueError(f"it would run it as {config.model_type}, which is another model")
            return cls.from_pretrained(location, revision=revision, dtype="float32", **plain)
        except Exception as error:  # it raises many kinds
            raise JaxModelsError(f"transformers can't open {source}: {error}") from error


def run_reference(reference: Any, ids: list[int], **inputs: np.ndarray) -> dict[str, Any]:
    """Its outputs for one row, as float32 arrays without the batch axis."""
    import torch

    def plain(x: Any) -> np.ndarray:
        return x[0].float().cpu().numpy()

    with torch.no_grad():
        given = {name: torch.tensor(x, device=reference.device) for name, x in inputs.items()}
        row = torch.tensor([ids], device=reference.device)
        output = reference(row, **given, output_hidden_states=True)
    found = {name: plain(x) for name, x in output.items() if torch.is_tensor(x)}
    return found | {"hidden_states": list(map(plain, output.hidden_states))}


def editing_routers(
    reference: Any, edits: Sequence[Callable[[np.ndarray], np.ndarray]]
) -> AbstractContextManager:
    """Within it, each router chooses by what its edit makes of its (seq, experts) logits."""
    import torch

    routers = [each for each in reference.modules() if type(each).__name__.endswith("Router")]
    by_weight = {id(router.weight): edit for router, edit in zip(routers, edits, strict=False)}

    # A router chooses in the call that makes its logits, so no module's hook comes between.
    class Editing(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
        ) -> Any:
            result = function(*args, **kwargs or {})
            if function is torch.nn.functional.linear and (edit := by_weight.get(id(args[1]))):
                return result.new_tensor(edit(result.cpu().numpy()))
            return result

    return Editing()
