from tests.cluster.router.chaos import play


def test_thousands_of_histories_leave_right_answers_and_no_page():
    play(range(250, 2250))
