"""The commands and their flags. This imports nothing heavy, so that `--help` is quick.

`_parser` lists the commands. For each, it names the module that runs it, and a function below
that adds its flags. Flags that several commands share follow those functions.
"""

import re
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

AddFlags = Callable[[ArgumentParser], None]
AddArgument = Callable[..., Action]  # of a parser, or of one of its groups

_DTYPES = ("float32", "bfloat16", "float16")
_QUANTIZED = ("int8", "int4", "w4a16")
_FORMATS = ("lines", "jsonl", "csv", "parquet")


def parse(argv: Sequence[str] | None) -> Namespace:
    """argparse takes a list of arguments at one place only, but users put flags among them.

    So what it leaves over is added to the command's list here.
    """
    parser = _parser()
    args, leftovers = parser.parse_known_args(argv)
    literals = []  # after --, even what looks like a flag is a text
    if "--" in leftovers:
        separator = leftovers.index("--")
        literals = leftovers[separator + 1 :]
        leftovers = leftovers[:separator]

    positional_list = getattr(args, "texts", getattr(args, "more_data", None))
    has_unknown_flag = any(re.fullmatch(r"-\S+", word) for word in leftovers)
    if has_unknown_flag or (positional_list is None and (leftovers or literals)):
        parser.error(f"unrecognized arguments: {' '.join(leftovers or literals)}")
    if positional_list is not None:
        positional_list += leftovers + literals
    return args


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="jaxmodels", description="Run Hugging Face checkpoints on any JAX mesh."
    )
    parser.add_argument("--version", action="version", version=version("jaxmodels"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, add_flags: AddFlags, summary: str) -> None:
        # No abbreviations: a flag added later would make somebody's script ambiguous.
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(module=module)
        _add_model_flags(sub)
        add_flags(sub)

    command("generate", "generation", _generate, "Answer a prompt, or continue it.")
    command("chat", "generation", _chat, "Talk to a model. /reset starts over; /quit leaves.")
    command("caption", "generation", _caption, "Describe images.")
    command(
        "serve", "serving", _serve, "Offer a model over HTTP, with OpenAI's and Anthropic's APIs."
    )
    command("transcribe", "transcription", _transcribe, "Write down speech, or make subtitles.")
    command("score", "tasks", _score, "Give texts' log-probability and perplexity.")
    command("embed", "tasks", _embed, "Turn texts into vectors.")
    command("fill-mask", "tasks", _fill_mask, "Guess the token at each [MASK].")
    command("classify", "tasks", _classify, "Label texts or pairs, or find entities.")
    command("answer", "tasks", _answer, "Find the answer to questions in a context.")
    command("finetune", "training", _finetune, "Train a model on a file of examples.")
    command("evaluate", "training", _evaluate, "Give a model's loss on a file of examples.")
    command("inspect", "inspection", _inspect, "Show what the compiler builds, without weights.")
    command("plan", "planning", _plan, "Show what each device will hold.")
    command("export", "exporting", _export, "Write a model anew: merged, cast or quantized.")
    command("verify", "verification", _verify, "Compare a model on its mesh with transformers.")
    return parser


def _generate(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    add = parser.add_argument
    add(
        "texts",
        nargs="*",
        metavar="PROMPT",
        help="one is streamed and several run as a batch; - reads standard input",
    )
    _add_file_flags(parser)
    add("--batch-size", type=int, metavar="N", help="prompts that run at once")
    add("--raw", action="store_true", help="don't apply the chat template")
    _add_image_flags(parser, attach=True)
    _add_generation_flags(parser, system=True)


def _chat(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    parser.set_defaults(batch_size=None)
    _add_image_flags(parser, attach=True)
    _add_generation_flags(parser, system=True)


def _caption(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    parser.set_defaults(batch_size=None)
    add = parser.add_argument
    add("texts", nargs="+", metavar="IMAGE", help="one is streamed and several run as a batch")
    add(
        "--prompt",
        help='follows each image (default: "A picture of", or in a chat "Describe this image.")',
    )
    _add_image_flags(parser)
    _add_magma_flags(parser)
    _add_generation_flags(parser, system=False)


def _serve(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine reaches")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes any free one")
    add("--api-key", metavar="KEY", help="that requests must send (default: $JAXMODELS_API_KEY)")
    add("--name", help="by which requests ask for the model (default: MODEL)")
    add("--adapter", action="append", default=[], metavar="NAME=FOLDER", help="a LoRA to offer too")
    add("--adapter-folder", metavar="FOLDER", help="from which requests may load more adapters")
    add("--batch-size", type=int, metavar="N", help="requests at once (default: 16 for each --dp)")
    add("--max-queue", type=int, default=256, metavar="N", help="that may wait (default: 256)")
    add("--cache-tokens", type=int, metavar="N", help="the cache's size (default: by the memory)")
    add("--cache-dtype", choices=["int8"], help="store keys and values in eight bits")
    add("--no-prefix-cache", action="store_true", help="compute every prompt from its start")
    _add_decoding_flags(add)
    _add_image_flags(parser)


def _transcribe(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    add = parser.add_argument
    add(
        "texts",
        nargs="+",
        metavar="SOUND",
        help="WAV, FLAC, MP3, Ogg and more; - is standard input",
    )
    add("--language", help="that is spoken, as in fr or French (default: detect it)")
    add("--translate", action="store_true", help="write English, whatever is spoken")
    add("--timestamps", action="store_true", help="give each segment its start and end")
    add("--format", choices=["text", "json", "srt", "vtt"], help="default: by --output, or text")
    add("-o", "--output", metavar="PATH", help="a file, or a folder to hold one for each sound")
    add("--prompt", metavar="TEXT", help="taken to come before, such as the spelling of names")
    add("--temperature", type=float, metavar="T", help="default: 0, and higher where that fails")
    add("--num-beams", type=int, metavar="N", help="for a beam search")
    add("--batch-size", type=int, metavar="N", help="sounds that run at once")
    add("--generation-config", metavar="JSON", help="entries to change in generation_config.json")


def _score(parser: ArgumentParser) -> None:
    _add_task_flags(parser)
    add = parser.add_argument
    add("--pairs", action="store_true", help="for an encoder-decoder: sources with their targets")
    add("--whole", action="store_true", help="score all of --file as one text")
    add("--stride", type=int, metavar="N", help="tokens between windows (default: half of one)")


def _embed(parser: ArgumentParser) -> None:
    _add_task_flags(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="FILE.npy", help="where to write them; or use --json")
    add("--prompt-name", metavar="NAME", help="one of the checkpoint's prompts, such as query")
    add("--pooling", help="mean, cls, max and more (default: the checkpoint's)")
    add("--normalize", action=BooleanOptionalAction, help="scale them to length one")


def _fill_mask(parser: ArgumentParser) -> None:
    _add_task_flags(parser)
    add = parser.add_argument
    add("--top-k", type=int, default=5, metavar="K", help="candidates for each mask (default: 5)")


def _classify(parser: ArgumentParser) -> None:
    _add_task_flags(parser)
    add = parser.add_argument
    add("--pairs", action="store_true", help="take texts two at a time, or lines split by a tab")


def _answer(parser: ArgumentParser) -> None:
    _add_task_flags(parser)
    add = parser.add_argument
    add("--context", metavar="TEXT", help="for all the questions")
    add("--context-file", metavar="FILE", help="the same, from a file")
    add("--max-answer-length", type=int, default=30, metavar="N", help="in tokens (default: 30)")
    add("--overlap", type=int, metavar="N", help="tokens that neighbouring windows share")
    add("--allow-no-answer", action="store_true", help="for models trained on SQuAD 2")


def _finetune(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    _add_data_flags(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="for the result; an unfinished run there is resumed")
    add("--preview", action="store_true", help="only show the first rows, and what is learned")
    add("--eval-data", action="append", metavar="FILE", help="default: hold out some of DATA")
    add("--eval-fraction", type=float, metavar="F", help="default: 0.05, up to 500 rows")
    add("--eval-every", type=int, metavar="STEPS", help="default: each epoch")
    add("--save-every", type=int, metavar="STEPS", help="default: 100")

    add = parser.add_argument_group("what trains").add_argument
    add("--train", choices=["all", "lora", "adapters"], help="default: what MODEL has, or else all")
    add("--lora-rank", type=int, metavar="R", help="default: 8")
    add("--lora-alpha", type=float, metavar="A", help="default: twice the rank")
    add("--lora-dropout", type=float, metavar="P", help="default: 0")
    add("--lora-target", action="append", metavar="NAME", help="as in q_proj (default: all)")
    add("--merge", action="store_true", help="save LoRA merged into a whole model")
    add("--adapter", action="append", metavar="SITE[:TYPE[:FACTOR]]", help="add one to GPT-J")

    add = parser.add_argument_group("how it trains").add_argument
    add("--epochs", type=float, metavar="N", help="default: 1")
    add("--steps", type=int, metavar="N", help="in place of --epochs")
    add("--batch-size", type=int, metavar="N", help="rows in each step, in all (default: 8)")
    add("--learning-rate", type=float, metavar="R", help="default: 2e-5; LoRA 2e-4; adapters 8e-4")
    add("--encoder-learning-rate", type=float, metavar="R", help="for an image encoder")
    add("--warmup", type=float, metavar="N", help="steps, or a fraction of them (default: 0.05)")
    add("--schedule", choices=["cosine", "linear", "constant"], help="default: cosine")
    add("--weight-decay", type=float, metavar="D", help="default: 0")
    add("--clip", type=float, metavar="NORM", help="of the gradient (default: 1; 0 is off)")
    add("--dpo-beta", type=float, metavar="B", help="for chosen and rejected (default: 0.1)")
    add("--reward-model", action="store_true", help="learn to score those, in place of DPO")
    add("--center-rewards-coefficient", type=float, metavar="C", help="keeps such scores near 0")
    add("--scale", type=float, metavar="S", help="of an embedder's similarities (default: 20)")
    _add_memory_flags(add)
    add("--seed", type=int, help="for the order, new weights and dropout (default: 0)")
    _add_reward_flags(parser)
    _add_image_flags(parser)
    _add_magma_flags(parser)


def _add_reward_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reinforcement learning, by GRPO").add_argument
    add_function = partial(add, action="append", default=[], metavar="FILE:FUNCTION")
    add_function("--reward", help="scores completions, as in trl; may be repeated")
    add(
        "--reward-weight",
        action="append",
        type=float,
        dest="reward_weights",
        metavar="W",
        help="one for each --reward (default: 1)",
    )
    add_function("--tool", help="that the model may call; may be repeated")
    add("--max-tool-calling-iterations", type=int, metavar="N", help="default: no limit")
    add("--num-generations", type=int, metavar="N", help="for each prompt (default: 8)")
    add("--num-generations-eval", type=int, metavar="N", help="default: as many")
    add("--max-new-tokens", type=int, metavar="N", help="in a completion (default: 512)")
    add("--temperature", type=float, metavar="T", help="default: 1")
    add("--top-k", type=int, metavar="K", help="default: off")
    add("--top-p", type=float, metavar="P", help="default: off")
    add("--min-p", type=float, metavar="P", help="default: off")
    add("--repetition-penalty", type=float, metavar="R", help="default: off")
    add("--chat-template-kwargs", metavar="JSON", help="variables for the template")
    add("--loss-type", choices=["dapo", "grpo", "dr_grpo"], help="default: dapo")
    add("--scale-rewards", choices=["group", "batch", "none"], help="default: group")
    add("--importance-sampling-level", choices=["token", "sequence"], help="default: token")
    add("--epsilon", type=float, metavar="E", help="the ratio's clipping (default: 0.2)")
    add("--epsilon-high", type=float, metavar="E", help="upwards (default: the same)")
    add("--beta", type=float, metavar="B", help="the KL term's weight (default: 0)")
    add("--num-iterations", type=int, metavar="N", help="updates on each batch (default: 1)")
    add("--router-aux-loss-coef", type=float, metavar="C", help="for a mixture of experts")
    add("--mask-truncated-completions", action="store_true", default=None, help="don't learn those")


def _evaluate(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    _add_data_flags(parser)
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="default: 8")
    _add_image_flags(parser)
    _add_magma_flags(parser)


def _inspect(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    add = parser.add_argument
    add(
        "--work",
        choices=["forward", "gradient", "decode"],
        default="forward",
        help="a forward pass (the default), it with its backward pass, or one greedy decode step",
    )
    add("--batch-size", type=int, metavar="N", help="default: a row for each of --dp, --fsdp, --ep")
    add("--sequence-length", type=int, metavar="N", help="for decode, the cache's (default: 128)")
    add("--experts", metavar="TEXT", help="load the weights, and show which experts TEXT uses")


def _plan(parser: ArgumentParser) -> None:
    _add_mesh_flags(parser)
    # Unless the user gives a size, the plan ranks the meshes.
    parser.set_defaults(tp=None, dp=None, fsdp=None, ep=None, cp=None, pp=None)
    parser.epilog = "MODEL may also be a config.json, or a built-in name such as llama-3-70b."
    add = parser.add_argument
    add("--hardware", metavar="NAME", help="rank its meshes: v5e-8, v5p-128, h100x8 and the like")
    add("--compile", action="store_true", help="also ask that hardware's compiler")
    add("--devices", type=int, metavar="N", help="without --hardware, rank every mesh of N")
    add("--memory", metavar="SIZE", help="of each device, such as 16GiB")
    add("--batch-size", type=int, metavar="N", help="rows in all (default: 1; in training, 8)")
    add("--sequence-length", type=int, metavar="N", help="tokens in each (default: up to 2048)")

    add = parser.add_argument_group("training").add_argument
    add("--train", choices=["all", "lora", "adapters"], help="default: plan for inference")
    add("--lora-rank", type=int, metavar="R", help="default: 8")
    add("--num-generations", type=int, metavar="N", help="plan for GRPO, with N for each prompt")
    add("--beta", type=float, metavar="B", help="its KL term's weight, which needs a reference")
    _add_memory_flags(add)


def _export(parser: ArgumentParser) -> None:
    parser.set_defaults(dtype="auto")
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", required=True, help="where to write it")
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of each file (default: 5GB)")
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--calibration",
        metavar="FILE",
        help="texts to calibrate four bits on, up to 65,536 tokens (default: the model's own)",
    )
    add("--no-calibration", action="store_true", help="only round the weights, as loading does")
    parser.add_argument("--column", metavar="NAME", help="of that file's texts (default: text)")


def _verify(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    parser.set_defaults(dtype="float32")
    add = parser.add_argument
    add(
        "--prompt",
        metavar="TEXT",
        help="to run through both (default: random tokens, more than any window or chunk)",
    )
    add("--max-new-tokens", type=int, default=16, metavar="N", help="to compare (default: 16)")
    add("--tolerance", type=float, metavar="E", help="for relative errors (default: by the dtype)")


def _add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--dtype", choices=[*_DTYPES, "auto"], help="to compute in; auto is the checkpoint's own")
    add("--quantize", choices=_QUANTIZED, help="store the large weights in fewer bits")
    add(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="a module or a .py file that registers your model classes",
    )


def _add_mesh_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tp", type=int, default=1, metavar="N", help="devices to split the model over")
    add("--dp", type=int, default=1, metavar="N", help="replicas to split a batch over")
    add("--fsdp", type=int, default=1, metavar="N", help="devices to split a batch and the weights")
    add("--ep", type=int, default=1, metavar="N", help="devices to split a batch and the experts")
    add("--cp", type=int, default=1, metavar="N", help="devices to split each row's tokens over")
    add("--pp", type=int, default=1, metavar="N", help="pipeline stages to split the blocks over")
    add("--sequence-parallel", action="store_true", help="split norms and residuals over --tp too")
    add("--json", action="store_true", help="print each result as a line of JSON")


def _add_running_flags(parser: ArgumentParser) -> None:
    """For a command that runs a model, which it gets from a `ModelLoader`."""
    _add_mesh_flags(parser)
    # The loader reads these too, though only some commands have flags for them.
    parser.set_defaults(preprocessor=None, generation_config=None, takes_magma_flags=False)
    parser.set_defaults(config=None, lm_config=None, vision_dtype=None, tokenizer=None)
    parser.set_defaults(chat_template=None)
    add = parser.add_argument
    add("--serialize", type=int, metavar="N", help="keep the embedding and head in N pieces")
    add("--scan-layers", action="store_true", help="compile sooner, but perhaps decode more slowly")
    add("--no-check-config", action="store_true", help="load despite tensors that the config lacks")

    add = parser.add_argument_group("several hosts, each running this command").add_argument
    add("--distributed", action="store_true", help="find the others, on a TPU slice or under Slurm")
    add("--coordinator", metavar="HOST:PORT", help="or name the first one, with the next two flags")
    add("--hosts", type=int, metavar="N", help="how many processes there are")
    add("--host-index", type=int, metavar="I", help="which one this is, from 0")


def _add_file_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--file", metavar="FILE", help="read texts from a file; - is standard input")
    add("--format", choices=_FORMATS, help="default: by the file's extension")
    add("--column", action="append", metavar="NAME", help="the column or key; twice for pairs")


def _add_task_flags(parser: ArgumentParser) -> None:
    _add_running_flags(parser)
    add = parser.add_argument
    add("texts", nargs="*", metavar="TEXT")
    _add_file_flags(parser)
    add("--max-length", type=int, metavar="N", help="in tokens (default: the model's)")
    add("--batch-size", type=int, metavar="N", help="default: suited to the texts' length")


def _add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a JSON, CSV, Parquet or text file; - is standard input")
    add("more_data", nargs="*", default=[], metavar="MORE", help="more such files, read in order")
    add("--format", choices=_FORMATS, help="default: by the file's extension")
    add("--column", action="append", default=[], metavar="KEY=NAME", help="as in text=review")
    add("--drop-column", action="append", default=[], metavar="NAME", help="read as if without it")
    add("--max-length", type=int, metavar="N", help="cut rows to N tokens (default: none is cut)")
    add("--packing", action="store_true", help="fill rows of --max-length with whole examples")


def _add_memory_flags(add: AddArgument) -> None:
    add("--accumulate", type=int, metavar="N", help="take each batch in N microbatches")
    add("--rematerialize", action="store_true", help="compute blocks twice, to save memory")


def _add_generation_flags(parser: ArgumentParser, *, system: bool) -> None:
    add = parser.add_argument_group("generation (defaults come from the checkpoint)").add_argument
    if system:
        add("--system", metavar="TEXT", help="a system message for the chat template")
    add("--max-new-tokens", type=int, metavar="N", help="stop after this many tokens")
    add("--min-new-tokens", type=int, metavar="N", help="don't stop before this many")
    add("--num-beams", type=int, metavar="N", help="above 1 is a beam search")
    add("--length-penalty", type=float, metavar="P", help="in that, above 0 favours long answers")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="no N tokens in a row come twice")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="skip tokens under P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats")
    add("--presence-penalty", type=float, metavar="P", help="for tokens that the answer has")
    add("--frequency-penalty", type=float, metavar="P", help="for each time that it has them")
    add("--json-schema", metavar="JSON", help="answer with JSON that fits this schema")
    add(
        "--reasoning-effort", metavar="LEVEL", help="none, minimal, low, medium, high, xhigh or max"
    )
    add("--thinking-token-budget", type=int, metavar="N", help="close a thought after this many")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--stop", action="append", dest="stop_strings", metavar="TEXT", help="end at this text")
    add("--eos-token-id", action="append", type=int, metavar="ID", help="end at this token")
    add(
        "--prompt-lookup",
        type=int,
        dest="prompt_lookup_num_tokens",
        metavar="N",
        help="speculative decoding: draft N tokens from the prompt, for answers that copy it",
    )
    _add_decoding_flags(add)
    add("--logprobs", action="store_true", help="with --json, add each token's log-probability")


def _add_decoding_flags(add: AddArgument) -> None:
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's")
    add("--generation-config", metavar="JSON", help="entries to change in generation_config.json")
    add("--assistant-model", metavar="MODEL", help="speculative decoding: a small one that drafts")
    add("--num-assistant-tokens", type=int, metavar="N", help="in each of its drafts (default: 3)")


def _add_image_flags(parser: ArgumentParser, *, attach: bool = False) -> None:
    add = parser.add_argument_group("images").add_argument
    if attach:
        add("--image", action="append", default=[], metavar="FILE", help="shown before the text")
    add("--preprocessor", metavar="JSON", help="entries to change in preprocessor_config.json")


def _add_magma_flags(parser: ArgumentParser) -> None:
    parser.set_defaults(takes_magma_flags=True)
    add = parser.add_argument_group("MAGMA").add_argument
    add("--config", metavar="YAML", help="needed when MODEL is the original checkpoint")
    add("--lm-config", metavar="JSON", help="the language model's config (default: GPT-J 6B's)")
    add("--vision-dtype", choices=_DTYPES, help="of the image prefix (default: the same)")
    add("--tokenizer", metavar="NAME", help="default: the model's own, or else the original's")
