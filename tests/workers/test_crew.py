"""Who may follow a replica's first rank."""

import pytest

from crossfeed.core.protocol.channels import LOOPBACK, TOKEN_VARIABLE
from crossfeed.workers.collectives import listen
from crossfeed.workers.native.step_broadcast import accept_followers, join_leader


def test_only_those_with_the_clusters_token_are_accepted_and_in_the_order_of_their_ranks(monkeypatch):
    listener = listen(LOOPBACK)
    port = listener.getsockname()[1]
    with monkeypatch.context() as patch:
        patch.setenv(TOKEN_VARIABLE, "another cluster's")
        stranger = join_leader(LOOPBACK, port, 0)
    followers = {index: join_leader(LOOPBACK, port, index) for index in (1, 0)}

    for index, connection in enumerate(accept_followers(listener, 2)):
        with connection, followers[index]:
            connection.send_bytes(bytes([index]))
            assert followers[index].poll(60)
            assert followers[index].recv_bytes() == bytes([index])
    with stranger, pytest.raises(EOFError):
        stranger.recv_bytes()
