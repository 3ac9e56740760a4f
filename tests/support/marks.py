import pytest


def exhaustive(*values):
    """A case that runs only with `-m exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
