"""The command `finetune`."""

import json
from argparse import Namespace
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from jaxmodels.checkpoints.loading import load_checkpoint
from jaxmodels.checkpoints.room import require_room
from jaxmodels.checkpoints.source import Checkpoint
from jaxmodels.cli.opening import open_magma_with_tokenizer, open_with_tokenizer
from jaxmodels.cli.runtime import choose_dtype, chosen_packing, say, start_devices
from jaxmodels.cli.training_data import read_rows
from jaxmodels.errors import JaxModelsError
from jaxmodels.models import lora
from jaxmodels.models.registry import model_class
from jaxmodels.sharding.axes import Rules
from jaxmodels.training.data.forms import BERT_HEADS, Rows, form_of, labels_in
from jaxmodels.training.output import Output
from jaxmodels.training.run import Run
from jaxmodels.training.settings import OPTIONS, Settings
from jaxmodels.training.trainable import usual_kind


def finetune(args: Namespace) -> None:
    options = {name: value for name, value in vars(args).items() if name in OPTIONS}
    Settings.of(options | {"dtype": None}, "all")
    rows = read_rows(args.data, args.format, args.column)
    eval_rows = args.eval_data and read_rows(args.eval_data, args.format, args.column)
    mesh = start_devices(args)
    checkpoint, tokenizer, fresh = _open(args, rows + (eval_rows or []))
    kind = args.train or ("lora" if checkpoint.lora else usual_kind(checkpoint.outline()))
    _check_flags(args, kind, checkpoint)
    dtype = _compute_dtype(args, checkpoint, mesh)
    placement: dict[str, Any] = {
        "mesh": mesh,
        "rules": Rules(embed="dp" if args.fully_sharded else None),
        "dtype": "float32" if kind == "all" or args.merge else dtype,  # or changes are rounded away
        "packing": chosen_packing(args),
    }
    adapted = (
        partial(_with_new_lora, args) if kind == "lora" and not checkpoint.lora else lambda m: m
    )

    outline = checkpoint.outline(**placement)
    outline = checkpoint.lora.attach(outline) if checkpoint.lora else adapted(outline)
    hint = f"`jaxmodels plan {args.model} --train {kind} --memory SIZE` says what to change."
    require_room(checkpoint, **placement, hint=hint)
    run = Run(outline, tokenizer, rows, eval_rows, options | {"train": kind, "dtype": dtype}, True)
    with closing(Output(args.output, mesh)) as output:
        output.check(run.identity)
        loading = {"fresh": fresh, "seed": args.seed or 0, **placement}
        # In one expression, so that the loaded weights are freed once the state has its copy.
        state = run.start(adapted(load_checkpoint(checkpoint, **loading)), output)
        metrics = run.finish(state, _base(args, checkpoint), merge=args.merge).metrics
    last = {name: value for record in metrics for name, value in record.items()}
    print(json.dumps(last | {"output": args.output}) if args.json else f"Saved to {args.output}")


def _compute_dtype(args: Namespace, checkpoint: Checkpoint, mesh: Any) -> str:
    dtype = choose_dtype(args, checkpoint, mesh)
    dtype = str(checkpoint.dtype or "float32") if dtype == "auto" else dtype
    if dtype == "float16" and args.dtype != "float16":
        say("Training in float32, since float16 loses small gradients.")
        return "float32"
    return dtype


def _with_new_lora(args: Namespace, model: Any) -> Any:
    rank, alpha = lora.USUAL_RANK if args.lora_rank is None else args.lora_rank, args.lora_alpha
    if model.is_abstract:
        return lora.with_lora(model, lora.find_targets(model, args.lora_target), rank, alpha)
    return lora.add_lora(
        model, rank=rank, alpha=alpha, targets=args.lora_target, seed=args.seed or 0
    )


def _base(args: Namespace, checkpoint: Checkpoint) -> dict[str, Any]:
    """The model that a saved adapter changes."""
    if checkpoint.lora is None:
        return {"base_model": args.model, "revision": args.revision}
    stated = checkpoint.lora.config
    return {"base_model": stated["base_model_name_or_path"], "revision": stated.get("revision")}


def _open(args: Namespace, rows: Rows) -> tuple[Checkpoint, Any, str | None]:
    """The model that suits the data, its tokenizer, and what of it may have to be created."""
    ((form, _),) = Counter(form_of(row) for _, row in rows).most_common(1)
    if form == "caption":
        checkpoint, tokenizer = open_magma_with_tokenizer(args)
    elif args.config or args.lm_config or args.vision_dtype or args.no_check_config:
        raise JaxModelsError("MAGMA's flags need data with an image and a caption in each row.")
    else:
        checkpoint, tokenizer = open_with_tokenizer(args)
    config: Any = checkpoint.config
    if args.adapter:
        adapters = {
            **(getattr(config, "adapter_config", None) or {}),
            **dict(map(_adapter, args.adapter)),
        }
        return checkpoint.with_adapters(adapters), tokenizer, "adapters"
    if config.is_causal or form not in BERT_HEADS:
        return checkpoint, tokenizer, None
    head = model_class({"model_type": "bert", "architectures": [BERT_HEADS[form]]})
    predicts_tokens = hasattr(checkpoint.outline(), "predictions")
    if form == "text" and args.train == "lora" and not predicts_tokens:
        raise JaxModelsError(
            f"{args.model} has no masked-token head, and LoRA wouldn't train one. Use --train all."
        )
    known = config.labels if head is checkpoint.model_class else ()
    checkpoint = replace(checkpoint, model_class=head)
    if form in ("label", "tags") and (labels := labels_in(rows, known)) != known:
        if checkpoint.lora is not None and checkpoint.lora.has_head:
            raise JaxModelsError(f"{args.model} has a head for other labels. Start from its base.")
        wanted = "a number" if len(labels) == 1 else ", ".join(labels)
        say(f"Training a new head, for {wanted:.200}.")
        checkpoint = checkpoint.with_labels(labels, new_head=True)
    return checkpoint, tokenizer, "head"


def _adapter(text: str) -> tuple[str, dict[str, Any]]:
    site, *rest = text.split(":")
    if len(rest) > 2:
        raise JaxModelsError(
            f"--adapter takes SITE[:TYPE[:FACTOR]], like mlp:parallel:4, not {text}."
        )
    values = [int(each) if each.isdecimal() else each for each in rest]
    return site, dict(zip(("adapter_type", "downsample_factor"), values, strict=False))


def _check_flags(args: Namespace, kind: str, checkpoint: Checkpoint) -> None:
    shaping = [
        n for n in ("lora_rank", "lora_alpha", "lora_target") if getattr(args, n) is not None
    ]
    flags = [f"--{name.replace('_', '-')}" for name in shaping]
    if kind != "lora" and (flags or args.merge):
        raise JaxModelsError(f"{[*flags, '--merge'][0]} needs --train lora.")
    if flags and checkpoint.lora is not None:
        raise JaxModelsError(
            f"{args.model} is a LoRA adapter already, so {flags[0]} can't change it."
        )
    if args.fully_sharded and args.dp == 1:
        raise JaxModelsError(
            "--fully-sharded spreads the weights over --dp, so that must be above 1."
        )
    if args.quantize and (kind != "lora" or args.merge):
        raise JaxModelsError(
            "A quantized model trains only with --train lora, and without --merge."
        )
    if args.adapter and kind == "lora":
        raise JaxModelsError(
            "--adapter makes new weights, which --train lora would leave untrained."
        )
