"""Which connections a replica's driver accepts as followers."""

import pytest

from crossfeed.core.protocol.channels import LOOPBACK, TOKEN_VARIABLE
from crossfeed.workers.collectives import listen
from crossfeed.workers.native.step_broadcast import accept_followers, connect_to_driver


def test_only_peers_with_the_clusters_token_are_accepted_and_in_rank_order(monkeypatch):
    listener = listen(LOOPBACK)
    port = listener.getsockname()[1]
    with monkeypatch.context() as patch:
        patch.setenv(TOKEN_VARIABLE, "another cluster's")
        stranger = connect_to_driver(LOOPBACK, port, 0)
    followers = {index: connect_to_driver(LOOPBACK, port, index) for index in (1, 0)}

    for index, connection in enumerate(accept_followers(listener, 2)):
        with connection, followers[index]:
            connection.send_bytes(bytes([index]))
            assert followers[index].poll(60)
            assert followers[index].recv_bytes() == bytes([index])
    with stranger, pytest.raises(EOFError):
        stranger.recv_bytes()
