"""A worker process, seen from the main process."""

import os
import pickle
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from seekloader.workers.options import Options
from seekloader.workers.reader import Reader
from seekloader.workers.serving import BEAT, Role, serve
from seekloader.workers.transport.channel import Channel, readable
from seekloader.workers.transport.parcels import Delivery, Parcel, Receiver
from seekloader.workers.transport.pickling import dumps

_GRACE = 2.0  # seconds for a worker to finish its batch and leave


class Outcome(NamedTuple):
    """A worker's reply, or its error."""

    batch: Delivery | list[Any] | None = None
    """Still packed, or pinned and on its tray."""
    size: int = 0
    update: Any = None
    note: Any = None
    error: BaseException | None = None

    def holder(self) -> list[Any]:
        assert self.batch is not None
        return self.batch if isinstance(self.batch, list) else [self.batch.open()]


class Worker:
    def __init__(self, context: Any, options: Options, reader: Reader, role: Role) -> None:
        self.role, self._parent = role, os.getpid()
        self.started, self.gone, self.heard_at = False, False, time.monotonic()
        self.inbox: deque[Outcome] = deque()
        self._start: tuple[Any, ...] = ()
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self._receiver = Receiver(self.channel.detach)
        with theirs, _ctrl_c_held_back():
            arguments = (reader, options.dataset, options.worker_init_fn, role, theirs)
            self.process = context.Process(target=serve, args=arguments, daemon=True)
            self.process.start()

    def fileno(self) -> int:
        return self.channel.socket.fileno()

    def start_from(self, state: Any) -> None:
        """The reader is told with its next work."""
        self._start = (state,)

    def ask(self, work: Any) -> None:
        self.channel.send(dumps((work, *self._start)))
        self._start = ()

    def receive(self, pin: Callable[[Any], Any] | None) -> None:
        """Put what has arrived in the inbox."""
        try:
            messages = self.channel.receive()
        except (EOFError, OSError):
            self.gone = True
            return
        for message in messages:
            if message != BEAT:
                self.inbox.append(self._outcome(message, pin))
        self.started, self.heard_at = True, time.monotonic()

    def _outcome(self, message: bytearray, pin: Callable[[Any], Any] | None) -> Outcome:
        try:
            parcels, update, note, error = pickle.loads(message)
            deliveries = [self._receiver.accept(Parcel(*parcel)) for parcel in parcels]
            if error is not None:
                return Outcome(error=error)
            own = deliveries[-1]  # Any before it were made ahead, and then given up.
            return Outcome(own if pin is None else [pin(own.open())], own.size, update, note)
        except Exception as error:
            return Outcome(error=error)

    def is_dead(self) -> bool:
        """A dead worker's channel stays open if a process that it started has inherited it."""
        return not self.process.is_alive() and not readable([self], 0)

    def end(self, grace: float) -> str:
        """Make sure that the process is gone, and say what became of it."""
        self.gone, code = True, None
        self.channel.close()
        if self._parent == os.getpid():
            self.process.join(grace)
            if (code := self.process.exitcode) is None:
                self.process.kill()
                self.process.join(_GRACE)
        if code is None:
            return "stopped answering"
        if code >= 0:
            return f"exited with code {code}"
        hint = ", perhaps for lack of memory" if code == -9 else ""
        return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


@contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """A fork runs callbacks, and Python drops a KeyboardInterrupt that is raised in one."""
    handler, pressed = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(*pressed[0])


def listen(
    workers: list[Worker],
    timeout: float,
    pin: Callable[[Any], Any] | None = None,
    heard: Callable[[], None] = lambda: None,
) -> None:
    """Wait for news from any of the workers, and receive it."""
    try:
        ready = readable([worker for worker in workers if not worker.gone], timeout)
    except (ValueError, OSError):  # Another thread has just ended one.
        return
    for worker in ready:
        worker.receive(pin)
        heard()


def end_all(workers: list[Worker | None]) -> None:
    running = [worker for worker in workers if worker is not None]
    workers.clear()
    for worker in running:
        worker.channel.close()
    deadline = time.monotonic() + _GRACE
    for worker in running:
        worker.end(max(deadline - time.monotonic(), 0))
