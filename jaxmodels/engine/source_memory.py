"""The bookkeeping for an encoder-decoder, whose sequences also have pages for their sources.

Those are written at once, by the encoder, just before the sequence's first prefill. They are
published like any other, so a later request with the same source doesn't run the encoder at all.
"""

from collections.abc import Mapping

from jaxmodels.engine.page_memory import PageMemory, Prefix
from jaxmodels.engine.prefix_pool import PrefixPool
from jaxmodels.engine.sequence import Sequence
from jaxmodels.layers.state.paged import PoolSpec


class SourceMemory(PageMemory):
    """Pages for the decoder's tokens, and `source_pages` for the encoder's."""

    def __init__(
        self, sizes: Mapping[int, int], page_size: int, source_pages: int, *, prefix_cache: bool
    ) -> None:
        super().__init__(sizes, page_size, prefix_cache=prefix_cache)
        self.source_pool = PrefixPool(source_pages)

    def grow(self, spec: PoolSpec) -> None:
        super().grow(spec)
        self.source_pool.grow(spec.source_pages)

    def lookup(self, sequence: Sequence) -> Prefix:
        return super().lookup(sequence)._replace(source_pages=self._published_source(sequence))

    def admit(self, sequence: Sequence, prefix: Prefix, chunk: int, spare: int) -> bool:
        pool, count = self.source_pool, self._source_page_count(sequence)
        if not prefix.source_pages and pool.free < count:
            return False
        if not super().admit(sequence, prefix, chunk, spare):
            return False
        if prefix.source_pages:
            sequence.source_pages = [pool.share(page) for page in prefix.source_pages]
            return True
        sequence.source_pages = [pool.take() for _ in range(count)]
        if self.prefix_cache:
            for index, page in enumerate(sequence.source_pages):
                pool.evict(sequence.salt, (index,))  # what is left of an older copy
                pool.publish(page, sequence.salt, (index,))
        return True

    def retire(self, sequence: Sequence) -> None:
        for page in sequence.source_pages:
            self.source_pool.release(page)
        sequence.source_pages = []
        super().retire(sequence)

    def _published_source(self, sequence: Sequence) -> tuple[int, ...]:
        """All of its pages, or else none."""
        salt, count = sequence.salt, self._source_page_count(sequence)
        pages = [self.source_pool.find(salt, (index,)) for index in range(count)]
        found = tuple(page for page in pages if page is not None)
        return found if len(found) == count else ()

    def _source_page_count(self, sequence: Sequence) -> int:
        return -(-sequence.request.prompt.source_length // self.page_size)
