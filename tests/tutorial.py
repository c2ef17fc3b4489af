"""The user's own class from the docs. Importing this registers it."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "own-model.md"
SOURCE = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
exec(compile(SOURCE, str(PAGE), "exec"))
