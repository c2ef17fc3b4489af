"""The user's own classes from the docs. Importing this registers them."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "own-model.md"
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
exec(compile("\n".join(block for block in BLOCKS if "@jm.register" in block), str(PAGE), "exec"))
