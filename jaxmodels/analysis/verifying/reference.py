"""Running a checkpoint in transformers. This is the one module that imports torch."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from jaxmodels.analysis.verifying.encoder_decoder import Sample
from jaxmodels.checkpoints.folder import local_folder
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.experts import Experts
from jaxmodels.modeling.base import Model, file_tensors
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.registry import architecture
from jaxmodels.sharding.parameters import find_nodes

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

ReferenceSource: TypeAlias = "str | os.PathLike[str] | PreTrainedModel"


class ReferenceOutput(NamedTuple):
    """For one row, as float32 arrays without the batch axis."""

    hidden_states: list[np.ndarray]  # each block's input, and then the last hidden state
    heads: dict[str, np.ndarray]  # its other outputs, by their names
    encoder_hidden_states: tuple[np.ndarray, ...] = ()  # if `hidden_states` are a decoder's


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
    options: dict[str, object] = {**_plain_kernels(model)}
    with local_folder(source) as location:
        try:
            entries, _ = transformers.PreTrainedConfig.get_config_dict(location, revision=revision)
            if entries.get("model_type") in transformers.CONFIG_MAPPING:
                _require_same_type(model, location, revision)
            else:  # it borrows a class, whose weights are converted only under that one's type
                borrowed = entries | {"model_type": cls.config_class.model_type}
                options["config"] = cls.config_class.from_dict(borrowed)
            return cls.from_pretrained(location, revision=revision, dtype="float32", **options)
        except Exception as error:  # it raises many kinds
            raise JaxModelsError(f"transformers can't open {source}: {error}") from error


def _plain_kernels(model: Model) -> dict[str, str]:
    options = {"attn_implementation": "eager"}  # its fused attention may leave out a soft cap
    if find_nodes(model, Experts):  # and its grouped matmul refuses some widths
        options["experts_implementation"] = "eager"
    return options


def _require_same_type(
    model: Model, location: str | os.PathLike[str], revision: str | None
) -> None:
    import transformers

    config = transformers.AutoConfig.from_pretrained(location, revision=revision)
    if model.config.model_type not in (config.model_type, config.get_text_config().model_type):
        raise ValueError(f"it would run it as {config.model_type}, which is another model")


class Reweighted(NamedTuple):
    reference: "PreTrainedModel"
    errors: dict[str, float]  # how far each weight has moved, relative to its length


def with_weights_of(model: Model, reference: "PreTrainedModel") -> Reweighted:
    """A model like `reference`, with the weights that the codes of `model` stand for."""
    import torch

    config = copy.deepcopy(reference.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    is_whole = config.get_text_config() is not config
    tensors = file_tensors(model, model.config.composite if is_whole else None)
    stored = {
        name: torch.tensor(np.asarray(tensor.read(), np.float32))
        for name, tensor in tensors.items()
    }
    try:
        reweighted, report = type(reference).from_pretrained(
            None,
            config=config,
            state_dict=stored,
            dtype="float32",
            output_loading_info=True,
            **_plain_kernels(model),
        )
    except RuntimeError as error:
        raise JaxModelsError(
            "The reference has other sizes than the model. Pass its source."
        ) from error
    if report["unexpected_keys"]:
        raise JaxModelsError(
            f"The reference has no place for {min(report['unexpected_keys'])}. Pass the model's "
            "source."
        )

    # compressed-tensors decodes its weights in the first call.
    if isinstance(model, EncoderDecoder):
        run_encoder_decoder(reference, *Sample.of(model, [0])[:2])
    else:
        run_reference(reference, [0])
    originals, errors = reference.state_dict(), {}
    for name, weight in reweighted.state_dict().items():
        if name in report["missing_keys"]:  # of a part that we don't run
            continue
        original = originals.get(name)
        if original is None or original.shape != weight.shape or original.itemsize < 2:
            raise JaxModelsError(
                f"transformers keeps {name} encoded, so it can't be compared. Pass the checkpoint "
                "as it was before it was quantized."
            )
        original = original.float().cpu()
        errors[name] = float((weight - original).norm() / (original.norm() + 1e-30))
    return Reweighted(reweighted, errors)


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


def run_encoder_decoder(
    reference: "PreTrainedModel", source: np.ndarray, target: list[int]
) -> ReferenceOutput:
    import torch

    device = reference.device
    source_row = torch.tensor(source[None], device=device)
    with torch.no_grad():
        output = reference(
            source_row if source_row.is_floating_point() else source_row.long(),
            decoder_input_ids=torch.tensor([target], device=device),
            output_hidden_states=True,
        )
    return ReferenceOutput(
        [_only_row(state) for state in output.decoder_hidden_states],
        {"logits": _only_row(output.logits)} if "logits" in output else {},
        tuple(_only_row(state) for state in output.encoder_hidden_states),
    )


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


class Routing(NamedTuple):
    """One call of a router."""

    logits: np.ndarray  # (seq, experts)
    chosen: np.ndarray  # (seq, top_k)
    output: object


Route = Callable[[np.ndarray | None], Routing]  # calls a router again, with any logits for its own


@contextmanager
def steering_routers(
    reference: "PreTrainedModel", steerings: Sequence[Callable[[Route], Routing]]
) -> Iterator[None]:
    """Within it, each router's result is that of the call which its steering returns."""

    def hook(
        steer: Callable[[Route], Routing],
        router: "torch.nn.Module",
        args: Sequence[object],
        _: object,
    ) -> object:
        return steer(partial(_route, router, args)).output

    routers = [module for module in reference.modules() if type(module).__name__.endswith("Router")]
    with ExitStack() as hooks:
        for router, steer in zip(routers, steerings, strict=False):
            hooks.callback(router.register_forward_hook(partial(hook, steer)).remove)
        yield


def _route(router: "torch.nn.Module", args: Sequence[object], logits: np.ndarray | None) -> Routing:
    """Whatever a router returns, a product makes its logits, and its last `topk` chooses."""
    import torch

    seen: dict[str, np.ndarray] = {}

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self,
            function: Callable[..., Any],
            types: Sequence[type],
            args: Sequence[object] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            result = function(*args, **kwargs or {})
            if function is torch.nn.functional.linear:
                if logits is not None:
                    result = result.new_tensor(logits).reshape(result.shape)
                seen["logits"] = result.flatten(0, -2).cpu().numpy().copy()
            elif function in (torch.topk, torch.Tensor.topk):
                seen["chosen"] = result.indices.flatten(0, -2).cpu().numpy()
            return result

    with Watching():
        output = router.forward(*args)
    return Routing(seen["logits"], seen["chosen"], output)
