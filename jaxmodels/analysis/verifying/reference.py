"""Running a checkpoint in transformers. This is the one module that imports torch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from jaxmodels.checkpoints.folder import local_folder
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.experts import Experts
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.registry import architecture
from jaxmodels.sharding.parameters import find_nodes

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

ReferenceSource: TypeAlias = "str | os.PathLike[str] | PreTrainedModel"
RouterEdit = Callable[[np.ndarray], np.ndarray]  # of a router's logits, of shape (seq, experts)


class ReferenceOutput(NamedTuple):
    """For one row, as float32 arrays without the batch axis."""

    hidden_states: list[np.ndarray]  # each block's input, and then the last hidden state
    heads: dict[str, np.ndarray]  # its other outputs, by their names


def require_torch() -> None:
    if find_spec("torch") is None:
        raise JaxModelsError(
            "Verifying runs transformers on torch, which isn't installed: pip install torch"
        )


def open_reference(
    source: ReferenceSource, model: Model, revision: str | None
) -> "PreTrainedModel":
    """transformers' model of the same class, in float32. A live one is taken as it is."""
    require_torch()
    if isinstance(source, str | os.PathLike):
        return _load(source, model, revision)
    if isinstance(source, Model) or not hasattr(source, "state_dict"):
        kind = type(source).__name__
        raise JaxModelsError(f"Expected a name, a folder or a transformers model, not a {kind}.")
    if revision is not None:
        raise JaxModelsError("Only hub models have a revision, and this one is in memory.")
    if source.training or source.dtype.itemsize < 4:
        raise JaxModelsError("The reference must be exact: pass reference.float().eval().")
    return source


def reference_class(model: Model) -> type["PreTrainedModel"]:
    import transformers

    name = architecture(model)
    if not hasattr(transformers, name):
        raise JaxModelsError(
            f"transformers has no model like this one, a {name}, so there is no reference to load. "
            "Open the reference yourself if you have one, and pass that."
        )
    return getattr(transformers, name)


def _load(source: str | os.PathLike[str], model: Model, revision: str | None) -> "PreTrainedModel":
    import transformers

    cls = reference_class(model)
    options = {"attn_implementation": "eager"}  # its fused attention may leave out a soft cap
    if find_nodes(model, Experts):  # and its grouped matmul refuses some widths
        options["experts_implementation"] = "eager"
    with local_folder(source) as location:
        try:
            config = transformers.AutoConfig.from_pretrained(location, revision=revision)
            if config.model_type != model.config.model_type:
                raise ValueError(f"it would run it as {config.model_type}, which is another model")
            return cls.from_pretrained(location, revision=revision, dtype="float32", **options)
        except Exception as error:  # it raises many kinds
            raise JaxModelsError(f"transformers can't open {source}: {error}") from error


def run_reference(
    reference: "PreTrainedModel", ids: list[int], **inputs: np.ndarray
) -> ReferenceOutput:
    import torch

    device = reference.device
    tensors = {name: torch.tensor(array, device=device) for name, array in inputs.items()}
    with torch.no_grad(), _recording_block_inputs(reference) as block_inputs:
        output = reference(torch.tensor([ids], device=device), **tensors, output_hidden_states=True)
    # Some families' own `hidden_states` has each block's result, where most have its input.
    hidden_states = [*(block_inputs or output.hidden_states[:-1]), output.hidden_states[-1]]
    heads = {name: _only_row(value) for name, value in output.items() if torch.is_tensor(value)}
    return ReferenceOutput([_only_row(state) for state in hidden_states], heads)


def _only_row(tensor: "torch.Tensor") -> np.ndarray:
    return tensor[0].float().cpu().numpy()


@contextmanager
def _recording_block_inputs(reference: "PreTrainedModel") -> Iterator[list["torch.Tensor"]]:
    """The input of each block in the last stack that runs, which is after any image encoder's."""
    recorded: list[torch.Tensor] = []

    def record(
        number: int, _: object, args: Sequence["torch.Tensor"], kwargs: dict[str, "torch.Tensor"]
    ) -> None:
        recorded[number:] = [args[0] if args else kwargs["hidden_states"]]

    with ExitStack() as hooks:
        layers = reference.config.get_text_config().num_hidden_layers
        for stack in _outermost_lists(reference):
            for number, block in enumerate(stack if len(stack) == layers else []):
                hook = block.register_forward_pre_hook(partial(record, number), with_kwargs=True)
                hooks.callback(hook.remove)
        yield recorded


def _outermost_lists(module: "torch.nn.Module") -> Iterator["torch.nn.ModuleList"]:
    import torch

    if isinstance(module, torch.nn.ModuleList):
        yield module
        return
    for child in module.children():
        yield from _outermost_lists(child)


def editing_routers(
    reference: "PreTrainedModel", edits: Sequence[RouterEdit]
) -> AbstractContextManager[object]:
    """Within it, each router chooses by what its edit makes of its logits, bias included."""
    import torch

    routers = [module for module in reference.modules() if type(module).__name__.endswith("Router")]
    edit_of_weight = {id(router.weight): edit for router, edit in zip(routers, edits, strict=False)}

    # A router chooses in the call that makes its logits, so no module's hook comes between.
    class Editing(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self,
            function: Callable[..., torch.Tensor],
            types: Sequence[type],
            args: Sequence[object] = (),
            kwargs: dict[str, object] | None = None,
        ) -> torch.Tensor:
            result = function(*args, **kwargs or {})
            if function is not torch.nn.functional.linear or id(args[1]) not in edit_of_weight:
                return result
            edit = edit_of_weight[id(args[1])]
            return result.new_tensor(edit(result.cpu().numpy()))

    return Editing()
