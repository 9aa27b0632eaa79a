"""Divides the cases of a parametrised test among the quick, the slow and the exhaustive suite."""

import pytest


def slow_except(cases, *quick):
    """Returns the cases as parameters, with all but the `quick` ones marked slow."""
    return _marked_except(pytest.mark.slow, cases, quick)


def exhaustive_except(cases, *kept):
    """Returns the cases of a slow test as parameters, with all but the `kept` ones marked exhaustive."""
    return _marked_except(pytest.mark.exhaustive, cases, kept)


def exhaustive_unless(is_kept):
    """Returns the marks for one case of a slow test."""
    return [] if is_kept else [pytest.mark.exhaustive]


def _marked_except(mark, cases, unmarked):
    assert all(each in cases for each in unmarked), unmarked
    return [pytest.param(case, marks=() if case in unmarked else mark) for case in cases]
