"""The docs say what the code does. A block's language says how it is checked.

- `python` runs, after those before it on its page. It must print the `text` block that directly
  follows it, or nothing if there is none.
- `console` is commands after a `$`, which run and must print the lines below them.
- `sh` doesn't run, but its `jaxmodels` commands must have valid flags.

In an output, `...` stands for any text.
"""

import doctest
import io
import re
import runpy
import shlex
import warnings
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest

from jaxmodels.cli import main
from jaxmodels.cli.arguments import parse
from tests.speech import require_espeak

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
DOWNLOADS = re.compile(
    r"HuggingFaceTB/|openai-community/|sentence-transformers/|dslim/|ibm-granite/|google/|openai/"
)


def blocks(page, *languages):
    return [block for block in BLOCK.finditer(page.read_text()) if block[1] in languages]


def examples(page):
    """For each one in order: its line, a function that runs it, and what it should print."""
    names = {"__name__": page.stem}
    for block in blocks(page, "python", "console"):
        line = block.string.count("\n", 0, block.start(2))
        if block[1] == "python":
            code = compile("\n" * line + block[2], page, "exec")
            yield line, partial(exec, code, names), block[3] or ""
            continue
        for session in re.split(r"^\$ jaxmodels ", block[2], flags=re.MULTILINE)[1:]:
            command, _, output = session.partition("\n")
            yield line, partial(main, shlex.split(command)), output


def with_marks(page):
    downloads = any(DOWNLOADS.search(block[2]) for block in blocks(page, "python", "console"))
    return pytest.param(page, id=page.name, marks=[pytest.mark.hub] if downloads else [])


def without_trailing_spaces(text):
    return re.sub(r" +$", "", text, flags=re.MULTILINE).strip("\n") + "\n"


@pytest.mark.parametrize("page", [with_marks(p) for p in PAGES if blocks(p, "python", "console")])
def test_the_examples_on_a_page_print_what_it_shows(page, tmp_path, monkeypatch):
    if '"espeak-ng"' in page.read_text():
        require_espeak()
    monkeypatch.chdir(tmp_path)
    # A command would otherwise change this for the rest of the process.
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    for line, run, shown in examples(page):
        with redirect_stdout(io.StringIO()) as output:
            run()
        expected, printed = map(without_trailing_spaces, (shown, output.getvalue()))
        if not doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS):
            assert printed == expected, f"{page.name}, line {line}"


def test_the_commands_that_are_only_shown_have_valid_flags():
    shown = "".join(block[2] for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"\bjaxmodels ([a-z][^<\n]*)", shown.replace("\\\n", ""))
    assert commands
    for command in commands:
        unquoted = command.removesuffix('"') if command.count('"') % 2 else command  # under ssh
        try:
            parse(shlex.split(unquoted, comments=True))
        except SystemExit:
            pytest.fail(f"jaxmodels {command}")


def test_every_link_leads_to_a_file_and_a_heading():
    def prose(page):
        return BLOCK.sub("", page.read_text())

    def anchors(page):
        headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    known, broken = {page: anchors(page) for page in PAGES}, []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in known[target]):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    text = readme.read_text()
    assert not [page.name for page in pages if f"({page.relative_to(ROOT)})" not in text]


@pytest.mark.parametrize("name", ["api_reference.py", "families_table.py"])
def test_a_generated_page_is_up_to_date(name):
    script = runpy.run_path(str(ROOT / "scripts" / name))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["page"]()
    assert is_current, f"{script['PAGE'].name} is stale. Run: python scripts/{name}"


def test_the_real_weights_that_the_table_of_families_names_are_in_a_test():
    listed = runpy.run_path(str(ROOT / "scripts" / "families_table.py"))["REAL_WEIGHTS"]
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/*.py"))
    assert not [name for names in listed.values() for name in names if f'"{name}"' not in tests]
