"""Printing: results on standard output, and remarks on standard error."""

import json
import re
import sys
from argparse import Namespace
from typing import Protocol, TextIO

from jaxmodels.errors import JsonObject

_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")  # but for tabs and line feeds


class Report(Protocol):
    """A result that prints as tables."""

    def to_dict(self) -> JsonObject: ...


def print_result(args: Namespace, fields: JsonObject, text: str) -> None:
    """One result: its `fields` as a line of JSON under --json, and otherwise its `text`."""
    print(json.dumps(fields) if args.json else for_terminal(text, sys.stdout))


def print_report(args: Namespace, report: Report) -> None:
    print(json.dumps(report.to_dict()) if args.json else report)


def say(message: str) -> None:
    print(for_terminal(message, sys.stderr), file=sys.stderr, flush=True)


def for_terminal(text: str, stream: TextIO) -> str:
    """A terminal would obey the control characters in a model or a file. A pipe gets them all."""
    if not stream.isatty():
        return text
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
