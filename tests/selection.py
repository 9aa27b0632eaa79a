"""Divides the cases of a parametrised test between the quick suite and the slow one."""

import pytest


def slow_except(cases, *quick):
    """Returns the cases as parameters, with all but the `quick` ones marked slow."""
    assert all(each in cases for each in quick), quick
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
