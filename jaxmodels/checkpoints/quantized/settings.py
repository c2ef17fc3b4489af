"""Reading a `quantization_config`, and noting all that isn't supported in place of raising."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxmodels.errors import Json, is_int


@dataclass(frozen=True)
class Settings:
    """A config, or an object within it. After a problem, each method returns a harmless value."""

    entries: Mapping[str, Json]
    problems: list[str] = field(default_factory=list)
    location: str = ""  # goes before each problem

    def within(self, entries: Mapping[str, Json], location: str = "") -> "Settings":
        """For an object inside this one. They share their problems."""
        return Settings(entries, self.problems, location)

    def note(self, problem: str) -> None:
        self.problems.append(self.location + problem)

    def get(self, key: str, default: Json = None) -> Json:
        return self.entries.get(key, default)

    def choice(self, key: str, *supported: Json, default: Json) -> Json:
        """The entry, which must be one of `supported`. Case doesn't matter."""
        value = self.get(key)
        if value is None:
            value = default
        elif isinstance(value, str):
            value = value.lower()
        if value in supported:
            return supported[supported.index(value)]  # so that 4.0 becomes 4
        self.note(f"{key}={value!r} isn't supported, only {' or '.join(map(repr, supported))}")
        return supported[0]

    def require(self, key: str, value: Json) -> None:
        """The entry must be absent, or have this value."""
        self.choice(key, value, default=value)

    def refuse(self, *keys: str) -> None:
        """These must be absent, or switched off."""
        for key in keys:
            if self.get(key):
                self.note(f"{key} isn't supported")

    def group_size(self, default: int | None = None) -> int | None:
        """None stands for one group with all the inputs."""
        value = self.get("group_size", default)
        if is_int(value, 1):
            return value
        if value not in (None, -1):
            self.note(f"group_size must be -1 or a positive number, not {value!r}")
        return None

    def block(self, key: str) -> tuple[int, int]:
        """The outputs and the inputs that share a scale."""
        value = self.get(key)
        if isinstance(value, list) and len(value) == 2 and all(is_int(size, 1) for size in value):
            return value[0], value[1]
        self.note(f"{key} must be two positive numbers, not {value!r}")
        return 1, 1

    def names(self, key: str) -> list[str]:
        value = self.get(key) or []
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            return value
        self.note(f"{key} must be a list of names")
        return []
