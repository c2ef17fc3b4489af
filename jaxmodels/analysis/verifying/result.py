"""What `jm.verify` returns."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from jaxmodels.display import Displayed, Table
from jaxmodels.errors import JsonObject


class Check(NamedTuple):
    passed: bool
    detail: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Displayed):
    """What `jm.verify` found. It is true if every check passed.

    Attributes:
        name: The model, its dtype and its mesh.
        length: How many tokens the text had.
        longest_edge: The model's longest window or chunk. Only a longer text shows a fault there.
        errors: After each layer and for each output, the largest relative error of any token.
            An image encoder comes first, and is given a random image.
        tolerance: The most that those may be.
        first_divergence: The first that is over it, or None.
        checks: Whether each `passed`, with a `detail`: "layers", "replicas", "collectives",
            "weights" if they are quantized,
            for a mixture of experts "routing", and for a language model "greedy text".
    """

    name: str
    length: int
    longest_edge: int
    errors: dict[str, float]
    tolerance: float
    first_divergence: str | None
    checks: dict[str, Check]

    @property
    def passed(self) -> bool:
        """Whether every check did."""
        return all(check.passed for check in self.checks.values())

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> JsonObject:
        """Dicts and numbers, ready for JSON. An error that isn't finite is None."""
        errors = {
            name: error if np.isfinite(error) else None for name, error in self.errors.items()
        }
        checks = {name: check._asdict() for name, check in self.checks.items()}
        return asdict(self) | {"errors": errors, "checks": checks, "passed": self.passed}

    def _tables(self) -> list[Table]:
        errors = [
            (name, f"{error:.1e}", "<- diverges here" if name == self.first_divergence else "")
            for name, error in self.errors.items()
        ]
        checks = [
            (name, "ok" if check.passed else "FAILED", check.detail)
            for name, check in self.checks.items()
        ]
        title = f"{self.name}, against transformers on {self.length:,} tokens"
        tables = [
            Table(title, ("after", "relative error", ""), errors),
            Table("Passed" if self.passed else "FAILED", (), checks),
        ]
        if self.length <= self.longest_edge:
            note = (
                f"A text of over {self.longest_edge:,} tokens would cross all windows and chunks."
            )
            tables.append(Table(note))
        return tables
