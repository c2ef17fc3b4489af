"""The commands and their flags."""

from argparse import ArgumentParser
from importlib.metadata import version


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="jaxmodels", description="Run Hugging Face checkpoints on any JAX mesh."
    )
    parser.add_argument("--version", action="version", version=version("jaxmodels"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        # No abbreviations: a flag added later would make somebody's script ambiguous.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _add_model_flags(sub)
        return sub

    generate = command("generate", "Answer a prompt, or continue it.")
    generate.add_argument(
        "prompts",
        nargs="+",
        metavar="PROMPT",
        help="one is streamed and several run as a batch; - reads standard input",
    )
    generate.add_argument("--raw", action="store_true", help="don't apply the chat template")
    _add_generation_flags(generate)

    chat = command("chat", "Talk to a model, a line at a time. /reset starts over; /quit leaves.")
    _add_generation_flags(chat)
    return parser


def _add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--tp", type=int, default=1, metavar="N", help="devices to split the model over")
    add("--dp", type=int, default=1, metavar="N", help="copies to split a batch over")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16", "auto"],
        help="auto is the checkpoint's own (default: one that is fast on this hardware)",
    )
    add("--json", action="store_true", help="print each result as a line of JSON")


def _add_generation_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("generation (defaults come from the checkpoint)").add_argument
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add("--max-new-tokens", type=int, metavar="N", help="stop after this many tokens")
    add("--min-new-tokens", type=int, metavar="N", help="allow no EOS before this many")
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="skip tokens under P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1 discourages repeats")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--stop", action="append", dest="stop_strings", metavar="TEXT", help="end at this text")
    add("--eos-token-id", action="append", type=int, metavar="ID", help="end at this token")
    add("--logprobs", action="store_true", help="with --json, add each token's log-probability")
