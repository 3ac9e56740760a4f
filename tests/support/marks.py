import pytest


def exhaustive(*values):
    """A case that runs only with `-m exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def gpu(*values):
    """A case that needs a GPU."""
    return pytest.param(*values, marks=pytest.mark.gpu)
