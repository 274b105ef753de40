"""A port for ranks to meet on. It needs no torch, so the demo's launcher can use it too."""

import socket


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
