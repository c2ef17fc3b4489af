"""Compiling an engine's programs ahead of its requests, all at once or while it serves.

The largest prefill and the largest decode step can do any work, only more slowly than one that
fits. So a server begins with those two, and takes up each other shape once a thread compiles it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest

import jax

from jaxmodels.engine.runner import Runner
from jaxmodels.engine.schedule import MULTI_STEP_ROWS, PageCopy, Step, StepShapes
from jaxmodels.modeling.vision import longest_bidirectional_span

Compile = Callable[[], object]


def warm_up(runners: Sequence[Runner], shapes: StepShapes) -> None:
    """Compile and run each program of these shapes."""
    for runner in runners:
        for step in _steps_of_padding(runner, shapes):
            runner.run_padding(step)
        for length in shapes.sources:  # which may be too long to be worth running
            runner.encoder_compiler_for(length)()


class GradualWarmUp:
    """Making one waits for the largest shapes.

    Attributes:
        shapes: Those that have been compiled so far.
    """

    def __init__(self, runners: Sequence[Runner], shapes: StepShapes) -> None:
        self.shapes = StepShapes(shapes.prefills[-1:], shapes.decodes[-1:], shapes.long_prefills)
        self.shapes = self.shapes._replace(sources=shapes.sources[-1:])
        warm_up(runners, self.shapes)

        later = [(shape, _compilers(runners, shape)) for shape in _smaller_shapes(shapes)]
        self._is_stopped = False
        self._thread = threading.Thread(
            target=self._compile, args=[later], name="jaxmodels-compile"
        )
        self._thread.start()

    @property
    def is_compiling(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """It waits for the program that is being compiled."""
        self._is_stopped = True
        self._thread.join()

    def _compile(self, later: list[tuple[StepShapes, list[Compile]]]) -> None:
        for shape, compilers in later:
            for compile in compilers:
                if self._is_stopped or not threading.main_thread().is_alive():
                    return
                with jax.set_mesh(None):  # as in a step, since this is part of what JAX caches by
                    compile()
            self.shapes = self.shapes.joined(shape)


def _smaller_shapes(shapes: StepShapes) -> Iterator[StepShapes]:
    """Each alone. The smallest come first, since the largest stand in worst for them."""
    decodes = [StepShapes([], [rows]) for rows in shapes.decodes[:-1]]
    prefills = [StepShapes([shape], []) for shape in shapes.prefills[:-1]]
    sources = [StepShapes([], [], sources=(length,)) for length in shapes.sources[:-1]]
    yield from filter(None, chain.from_iterable(zip_longest(sources, decodes, prefills)))
    yield StepShapes([], [], multi_step=shapes.multi_step)


def _compilers(runners: Sequence[Runner], shapes: StepShapes) -> list[Compile]:
    compilers: list[Compile] = []
    for runner in runners:
        compilers += map(runner.compiler_for, _steps_of_padding(runner, shapes))
        compilers += map(runner.encoder_compiler_for, shapes.sources)
    return compilers


def _steps_of_padding(runner: Runner, shapes: StepShapes) -> Iterator[Step]:
    """A step that has only padding, for each program that `runner` may need."""
    replicas = runner.model.layout.shards("batch")
    first_pages = dict.fromkeys(runner.spec.windows, 0)
    page_copies = (PageCopy(0, first_pages, first_pages),)
    for rows, width in shapes.prefills:
        yield Step([None] * (rows * replicas), width, page_copies, in_order=True)
    if longest_bidirectional_span(runner.model):
        for rows, width in shapes.all_prefills:
            yield Step([None] * (rows * replicas), width, in_order=True, sees_ahead=True)
    for rows in shapes.decodes:
        yield Step([None] * (rows * replicas), width=1)
        if runner.has_sequence_state:  # whose drafts need a program of their own
            yield Step([None] * (rows * replicas), width=1, in_order=True)
    if shapes.multi_step:
        yield Step([None] * MULTI_STEP_ROWS, width=1, is_multi_step=True)
