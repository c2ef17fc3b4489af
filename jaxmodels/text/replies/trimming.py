"""Streaming a text whose last white space may turn out to belong to the format."""

from jaxmodels.text.replies.cursor import Emit


class TrimmedText:
    """Emits what is added, but holds back white space until some other text follows it."""

    def __init__(self, emit: Emit, *, drops_leading_space: bool) -> None:
        self.drops_leading_space = drops_leading_space
        self.has_text = False
        self._emit = emit
        self._held = ""

    def add(self, text: str) -> None:
        words = text.rstrip()
        if words:
            self._emit(self.release(words))
        self._held += text[len(words) :]

    def release(self, words: str) -> str:
        """`words` after the white space that is held, for a caller who emits them itself."""
        text = self._held + words
        if self.drops_leading_space and not self.has_text:
            text = text.lstrip()
        self._held = ""
        self.has_text = True
        return text

    def separate(self) -> None:
        """Begin a new paragraph, if more text comes."""
        if self.has_text:
            self._held = "\n\n"

    def finish(self, *, without: str = "") -> None:
        """Emit the white space at the end too, but not the ending `without`."""
        self._held = self._held.removesuffix(without)
        if ending := self.release(""):
            self._emit(ending)
