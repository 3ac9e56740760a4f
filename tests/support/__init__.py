import pytest

# So that their failures show the values, as a test's own do.
pytest.register_assert_rewrite("tests.support.cases", "tests.support.oracle")
