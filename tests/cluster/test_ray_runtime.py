import socket
import threading
import time

from crossfeed.cluster.launch.ray_runtime import drain_while_reachable


def test_a_drain_outlasts_the_limit_while_the_head_is_there_and_ends_once_it_has_gone():
    finished, never = [], threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = "{}:{}".format(*head.getsockname())
        drain_while_reachable(lambda: finished.append(time.sleep(1)), address, seconds=0.5)
    assert finished
    drain_while_reachable(lambda: finished.append(never.wait(60)), address, seconds=0.1)
    assert len(finished) == 1
    never.set()
