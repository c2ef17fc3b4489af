"""Compiling takes these tests' time. So an engine has few programs, unless a test asks for more."""

import pytest

from jaxmodels.engine import engine
from jaxmodels.engine.resizing_engine import ResizingEngine

MAX_MULTI_STEP = engine._max_multi_step
STEP_SHAPES = {cls: cls._step_shapes for cls in (engine.Engine, ResizingEngine)}


@pytest.fixture
def multi_step(monkeypatch):
    """A request that is alone gets several tokens a step, as it usually does on a CPU."""
    monkeypatch.setattr(engine, "_max_multi_step", MAX_MULTI_STEP)


@pytest.fixture
def all_programs(monkeypatch, multi_step):
    """Engines are just as a user gets them."""
    for cls, step_shapes in STEP_SHAPES.items():
        monkeypatch.setattr(cls, "_step_shapes", step_shapes)
