"""Network namespaces on one bridge, which stand for machines."""

import socket
import subprocess
from contextlib import contextmanager

import psutil

HUB = "10.77.0.1"


def ip(command, enter=()):
    subprocess.run([*enter, "ip", *command.split()], check=True)


@contextmanager
def bridge():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == [], (
        "run scripts/test-network"
    )
    for command in (
        "link set lo up",
        "link add hub type bridge",
        f"address add {HUB}/24 dev hub",
        "link set hub up",
    ):
        ip(command)
    try:
        yield
    finally:
        ip("link delete hub")


class Machine:
    def __init__(self, number):
        self.address, self._port = f"10.77.0.{number}", f"port{number}"
        hold = "mount -t sysfs sysfs /sys && echo && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount"]
        ip(f"link add {self._port} type veth peer name eth0 netns {self._holder.pid}")
        ip(f"link set {self._port} master hub up")
        for command in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            ip(command, self.enter)

    def cut_off(self):
        """Its packets vanish, and neither end is told."""
        ip(f"link set {self._port} nomaster")

    def reconnect(self):
        ip(f"link set {self._port} master hub")

    def received_bytes(self):
        return psutil.net_io_counters(pernic=True)[self._port].bytes_sent

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        ip(f"link delete {self._port}")
        self._holder.communicate()
