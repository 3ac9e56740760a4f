"""Stands in for kube-proxy: one address, whose connections take turns among a Service's ready pods."""

import itertools
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def service_address(nodes, service, port):
    turns = itertools.count()

    def forward(client, *_):
        if pods := nodes.behind(service):
            with (
                suppress(OSError),
                socket.create_connection((pods[next(turns) % len(pods)].address, port)) as pod,
            ):
                other = {client: pod, pod: client}
                while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()
