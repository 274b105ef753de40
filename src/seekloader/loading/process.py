"""One of torch's worker processes, seen from the main process.

Each is started by a stock DataLoader of its own, so that it can be replaced alone. Torch sets the
process up as usual, and its `worker_init_fn` then serves our channel: see `serving`.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader

from seekloader.loading.channel import Channel
from seekloader.loading.fetch import Fetcher, Request
from seekloader.loading.options import Options
from seekloader.loading.pickling import dumps
from seekloader.loading.serving import HELLO, Host, Role, serve
from seekloader.loading.transport import Delivery, Parcel, Receiver

_GRACE = 2.0  # seconds for a worker to finish its batch and leave


class Worker:
    def __init__(self, options: Options, role: Role) -> None:
        self.role, self._parent = role, os.getpid()
        self.started, self.heard_at = False, time.monotonic()
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self._receiver = Receiver(self.channel.detach)
        context = _Context(options.multiprocessing_context or multiprocessing.get_context())
        with theirs:
            loader = DataLoader(
                Host(Fetcher(options), options.worker_init_fn, role, theirs),
                batch_size=None,
                sampler=(),
                num_workers=1,
                worker_init_fn=serve,
                multiprocessing_context=context,
                generator=torch.Generator(torch.get_default_device()),
            )
            # Until the process has started, it needs the queues that this iterator owns.
            self._starter: Any = iter(loader)
        self.process = context.process

    def ask(self, request: Request) -> None:
        plain = not request.indices or type(request.indices[0]) is int
        self.channel.send(pickle.dumps(tuple(request), 5) if plain else dumps(tuple(request)))

    def replies(self) -> list[tuple[Delivery | None, Any]]:
        """What has arrived: (delivery, replaced rows) or (None, error). EOFError if it has gone."""
        replies: list[tuple[Delivery | None, Any]] = []
        for message in self.channel.receive():
            if message == HELLO:
                self.started, self._starter = True, None
                continue
            parcel, rest = pickle.loads(message)
            replies.append((parcel and self._receiver.accept(Parcel(*parcel)), rest))
        self.heard_at = time.monotonic()
        return replies

    def end(self, grace: float) -> str:
        """Make sure that the process is gone, and say what became of it."""
        self.channel.close()
        code = None
        if self._parent == os.getpid():
            self.process.join(grace)
            if (code := self.process.exitcode) is None:
                self.process.kill()
                self.process.join(_GRACE)
        self._starter = None  # Left to the cycle collector, its queues would be closed twice.
        if code is None:
            return "stopped answering"
        if code >= 0:
            return f"exited with code {code}"
        hint = ", perhaps for lack of memory" if code == -9 else ""
        return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def end_all(workers: Iterable[Worker | None]) -> None:
    running = [worker for worker in workers if worker is not None]
    for worker in running:
        worker.channel.close()
    deadline = time.monotonic() + _GRACE
    for worker in running:
        worker.end(max(deadline - time.monotonic(), 0))


class _Context(BaseContext):
    """The user's multiprocessing context, except that the process it makes is ours to watch.

    If torch watched it, its death would raise in the main thread, at whatever line of the training
    step was running.
    """

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def get_context(self, method: str | None = None) -> Any:
        return self._inner

    def Process(self, **arguments: Any) -> "_StandIn":
        self.process = self._inner.Process(daemon=True, **arguments)
        return _StandIn(self.process.start)


class _StandIn:
    """What torch gets for a process: it can start it, and finds nothing to watch or to end."""

    def __init__(self, start: Callable[[], None]) -> None:
        self.start, self.pid = start, os.getpid()

    def is_alive(self) -> bool:
        return False

    def join(self, timeout: float | None = None) -> None:
        pass
