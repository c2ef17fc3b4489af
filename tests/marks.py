"""Which cases of a test belong to which run. pyproject.toml describes the marks."""

from itertools import product

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def exhaustive(*values, **options):
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def sweep(*axes, quick=(), slow=()):
    """Every combination of the axes' values, of which a tuple fills several arguments.

    Those not listed are exhaustive, so the listed ones must hold every value of every axis.
    """
    listed = [*quick, *slow]
    cases = {
        sum((value if isinstance(value, tuple) else (value,) for value in values), ()): values
        for values in product(*axes)
    }
    for axis, covered in zip(
        axes, zip(*(cases[case] for case in listed), strict=True), strict=True
    ):
        assert set(covered) == set(axis), f"No listed case has {set(axis) - set(covered)}"
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(quick, ())
    return [pytest.param(*case, marks=marks.get(case, pytest.mark.exhaustive)) for case in cases]
