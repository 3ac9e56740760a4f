import pytest

from tests.cluster.router.chaos import play
from tests.support.marks import exhaustive


@pytest.mark.parametrize("seeds", [range(250, 750), exhaustive(range(750, 2250))], ids=str)
def test_more_histories_leave_right_answers_and_no_page(seeds):
    play(seeds)
