import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.hub
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(compile("\n".join(blocks), page.name, "exec"), {})
