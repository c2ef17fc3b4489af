"""Write docs/api.md from the docstrings: `python scripts/api_reference.py`.

Signatures are read from the source, so the page doesn't depend on the versions of Python or JAX.
"""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, get_args

import jaxmodels as jm

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# API reference

This page is generated from the docstrings by `python scripts/api_reference.py`, so make any change
in those. It assumes `import jaxmodels as jm`. An entry without `jm.` is a base class or a type of
result, which you don't import yourself.
"""
# Each title, with a pattern for the modules that it covers. The first that matches is taken.
SECTIONS = {
    "Loading and saving": r"checkpoints\.(?!peft)|exporting\.|kernels\.exactness|images",
    "Meshes and sharding": r"sharding\.",
    "Generation": r"engine\.|text\.",
    "Scoring, encoder tasks and speech": r"tasks\.",
    "Training": r"training\.",
    "LoRA": r"lora\.|checkpoints\.peft",
    "Planning, verifying and analysis": r"planning\.|analysis\.",
    "Base classes": r"modeling\.",
    "Model families": r"models\.",
    "Serialized layers": r"layers\.serialized\.",
    "Layers": r"layers\.|kernels\.",
    "Everything else": r"",
}
OPAQUE = ("BlockCache", "State")  # users only pass these on, or never meet them


def page() -> str:
    sections: dict[str, list[Any]] = {title: [] for title in SECTIONS}
    for value in entries():
        module = value.__module__.removeprefix("jaxmodels.")
        title = next(title for title, pattern in SECTIONS.items() if re.match(pattern, module))
        sections[title].append(value)
    index = ["| section | entries |", "| --- | --- |"]
    blocks = []
    for title, values in sections.items():
        if values:
            index.append(f"| {title} | {', '.join(map(link, values))} |")
            blocks += [f"## {title}", *(block for value in values for block in entry(value))]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(index), *filter(None, blocks)]) + "\n"


@cache
def entries() -> tuple[Any, ...]:
    """The public names, then the classes that those inherit from or return."""
    found = [getattr(jm, name) for name in jm.__all__]
    for value in list(found):
        found += [base for base in bases(value) if members(base)]
        methods = [getattr(value, node.name) for node in members(value)]
        for function in [value, *methods]:
            found += result_types(getattr(function, "__annotations__", {}).get("return"))

    def order(value: Any) -> tuple:
        return not is_public(value), value.__module__, definition(value).lineno

    return tuple(sorted({value for value in found if value.__name__ not in OPAQUE}, key=order))


def result_types(annotation: Any) -> Iterator[type]:
    if inspect.isclass(annotation) and is_ours(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from result_types(argument)


def entry(value: Any) -> Iterator[str]:
    yield f"### `{full_name(value)}`"
    node = definition(value)
    if isinstance(node, ast.FunctionDef):
        yield function_signature(full_name(value), node)
        yield docstring(node)
        return
    constructor = next((m for m in methods_of(value) if m.name == "__init__"), None)
    if dataclasses.is_dataclass(value) or issubclass(value, tuple):
        yield signature(full_name(value), dataclass_fields(value))
    elif constructor and (is_public(value) or ast.get_docstring(constructor)):
        yield function_signature(full_name(value), constructor)
    yield docstring(node)
    if constructor:
        yield docstring(constructor)
    if parents := [base for base in bases(value) if base in entries()]:
        yield f"It inherits from {', '.join(map(link, parents))}."
    for member in members(value):
        yield f"#### `{value.__name__}.{member.name}`"
        if not any("property" in ast.unparse(each) for each in member.decorator_list):
            yield function_signature(member.name, member)
        yield docstring(member)


@cache
def definition(value: Any) -> Any:
    nodes = parsed(value.__module__).body
    return [node for node in nodes if getattr(node, "name", None) == value.__name__][-1]


@cache
def parsed(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[module]))


def methods_of(value: Any) -> list[ast.FunctionDef]:
    body = definition(value).body if inspect.isclass(value) else []
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    return [node for node in functions if not is_setter(node)]


def is_setter(node: ast.FunctionDef) -> bool:
    return any(ast.unparse(decorator).endswith(".setter") for decorator in node.decorator_list)


def members(value: Any) -> list[ast.FunctionDef]:
    """The public methods and properties of a class, except overrides that say nothing new."""
    inherited = {method.name for base in bases(value) for method in methods_of(base)}
    public = (m for m in methods_of(value) if m.name == "__call__" or not m.name.startswith("_"))
    return [m for m in public if ast.get_docstring(m) or m.name not in inherited]


def bases(value: Any) -> list[type]:
    return [base for base in getattr(value, "__mro__", ())[1:] if is_ours(base)]


def dataclass_fields(cls: type) -> list[str]:
    fields = {}
    for each in reversed([cls, *bases(cls)]):
        for node in definition(each).body:
            if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation):
                name = ast.unparse(node.target)
                fields[name] = parameter(name, node.annotation, node.value)
    keywords_only = dataclasses.is_dataclass(cls) and dataclasses.fields(cls)[0].kw_only
    return (["*"] if keywords_only else []) + list(fields.values())


def function_signature(name: str, node: ast.FunctionDef) -> str:
    args = node.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    pairs = zip(positional, defaults, strict=True)
    found = [parameter(a.arg, a.annotation, d) for a, d in pairs if a.arg not in ("self", "cls")]
    if args.vararg:
        found.append(parameter(f"*{args.vararg.arg}", args.vararg.annotation))
    elif args.kwonlyargs:
        found.append("*")
    pairs = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    found += [parameter(a.arg, a.annotation, default) for a, default in pairs]
    if args.kwarg:
        found.append(parameter(f"**{args.kwarg.arg}", args.kwarg.annotation))
    has_result = node.returns is not None and node.name != "__init__"
    return signature(name, found, f" -> {ast.unparse(node.returns)}" if has_result else "")


def parameter(name: str, annotation: ast.expr | None, default: ast.expr | None = None) -> str:
    text = name if annotation is None else f"{name}: {ast.unparse(annotation)}"
    if isinstance(default, ast.Call) and ast.unparse(default.func).endswith("field"):
        has_default = any(keyword.arg.startswith("default") for keyword in default.keywords)
        return f"{text} = ..." if has_default else text
    return text if default is None else f"{text} = {ast.unparse(default)}"


def signature(name: str, parameters: list[str], result: str = "") -> str:
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) > 100:
        line = f"{name}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){result}"
    return f"```py\n{line}\n```"


def docstring(node: Any) -> str:
    """In Markdown. A section such as `Args:` becomes a list, or a paragraph if it names nothing."""

    def section(match: re.Match) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Returns":
            return f"**Returns:** {' '.join(body.split())}\n"
        items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
        lines = "".join(f"- `{name}`: {meaning}\n" for name, _, meaning in items)
        return f"**{title.replace('Args', 'Arguments')}:**\n\n{lines}"

    pattern = r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n)+)"
    return re.sub(pattern, section, f"{ast.get_docstring(node) or ''}\n", flags=re.M).strip()


def is_ours(value: Any) -> bool:
    return value.__module__.startswith("jaxmodels.")


def is_public(value: Any) -> bool:
    return value.__name__ in jm.__all__ and getattr(jm, value.__name__) is value


def full_name(value: Any) -> str:
    return f"jm.{value.__name__}" if is_public(value) else value.__name__


def link(value: Any) -> str:
    return f"[`{value.__name__}`](#{full_name(value).replace('.', '').lower()})"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
