from tests.cluster.router.chaos import play


def test_every_request_ends_once_with_the_right_tokens_and_leaves_no_page():
    play(range(250))
