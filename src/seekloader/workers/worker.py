"""A worker process: what it does, and how the main process starts, asks and ends it."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from seekloader.seeding.rng import seed_every_device
from seekloader.workers import collate, open_files
from seekloader.workers.channel import Channel, readable
from seekloader.workers.concurrency import ReadPool, finish_reads
from seekloader.workers.failures import Portable, explain
from seekloader.workers.options import Options
from seekloader.workers.pickling import dumps
from seekloader.workers.reader import Reader
from seekloader.workers.transport import EncodedBatch, ReceivedBatch, Receiver, Sender

HEARTBEAT = b""
"""The message that says only that the worker is alive."""
_HEARTBEAT_EVERY = 0.05
_HEAP_HINT = 31 * 2**20
_GRACE = 2.0  # seconds for a worker to finish its batch and leave
_SHOW_STACKS = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else None


class WorkerIdentity(NamedTuple):
    """Who a worker is among its loader's."""

    id: int
    num_workers: int
    base_seed: int
    restarts: int = 0


class _Request(NamedTuple):
    work: Any
    alone: bool
    """Whether no other work may be under way with it, so that a crash can be put down to it."""
    start: tuple[Any, ...]
    """The state for the reader to go on from first, if it has an item."""


def _run_worker(
    reader: Reader,
    options: Options,
    identity: WorkerIdentity,
    end: socket.socket,
    stacks: socket.socket,
    offsets: dict[int, open_files.Offset],
) -> None:
    """The whole life of a worker."""
    # A collection would go through all that a fork has inherited, and so copy the parent's heap.
    gc.freeze()
    open_files.reopen(offsets)
    _act_as_torchs_worker(options.dataset, identity)
    if _SHOW_STACKS is not None:  # It answers even if the thread that hangs holds the GIL.
        stacks.setblocking(False)
        faulthandler.register(_SHOW_STACKS, stacks.fileno(), options.concurrency is not None)
    context = _WorkerContext(reader, options, Channel(end, blocking=True))
    with suppress(EOFError), closing(reader), closing(context):
        context.run(identity.id)


class _WorkerContext:
    """Runs the reader in a worker, and is its `ReadContext`."""

    def __init__(self, reader: Reader, options: Options, channel: Channel) -> None:
        self._reader, self._options, self._channel = reader, options, channel
        self._sender = Sender(channel.attach if hasattr(socket, "send_fds") else None)
        self._unsent: deque[EncodedBatch] = deque()
        self._heartbeat_at = -_HEARTBEAT_EVERY
        self._early: deque[_Request] = deque()  # given by `upcoming`
        self._later: deque[_Request] = deque()
        self._is_alone = False
        self._pool: ReadPool | None = None
        collate.install(self._sender)

    def run(self, worker: int) -> None:
        reader, channel, timings, failure = self._reader, self._channel, self._options.timings, None
        self.heartbeat()
        try:
            if self._options.worker_init_fn is not None:
                reader.init_worker(partial(self._options.worker_init_fn, worker))
        except Exception as error:
            failure = _error_message(explain(error, "in worker_init_fn"))
        timings.take()  # Those are the main process's.
        timings.begin(is_threaded=True)
        idles = type(reader).idle is not Reader.idle
        while not channel.broken:
            while not (self._early or self._later):
                while idles and timings.timed_read(reader.idle) and not self._has_news():
                    pass
                self._receive()
            request = (self._early or self._later).popleft()
            channel.send(failure or self._answer(request))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.stop()

    def pool(self) -> ReadPool:
        if self._pool is None:
            self._pool = ReadPool(self._options, weakref.ref(self))
        return self._pool

    def upcoming(self) -> list[Any]:
        if self._has_news():
            with suppress(EOFError):  # The next reply finds the channel broken.
                self._receive()
        later, new = self._later, []
        while later and not (self._is_alone or later[0].alone or later[0].start):
            new.append(later[0].work)
            self._early.append(later.popleft())
        return new

    def keep(self, batch: Any, fresh: bool) -> EncodedBatch:
        self._unsent.append(self._sender.encode(batch))
        return self._unsent[-1]

    def heartbeat(self) -> None:
        if (now := time.monotonic()) > self._heartbeat_at + _HEARTBEAT_EVERY:
            self._heartbeat_at = now
            self._channel.send(HEARTBEAT)

    def _has_news(self) -> bool:
        return bool(readable([self._channel.socket], 0))

    def _receive(self) -> None:
        self._later += (_Request._make(pickle.loads(each)) for each in self._channel.receive())

    def _answer(self, request: _Request) -> bytes:
        work, self._is_alone, timings = request.work, request.alone, self._options.timings
        try:
            if request.start:
                self._reader.start(*request.start)
            batch, update, note = timings.timed_read(self._reader.read, work, self)
            try:
                encoded = batch if type(batch) is EncodedBatch else self.keep(batch, True)
            except Exception as error:
                raise explain(error, f"while sending {self._reader.name(work)}")  # noqa: B904
        except Exception as error:
            return _error_message(error)
        # The receiver must get every batch, in order, to free the memory of those given up.
        batches = [self._unsent.popleft()]
        while batches[-1] is not encoded:
            batches.append(self._unsent.popleft())
        return pickle.dumps(([*map(tuple, batches)], update, note, timings.take(), None))


def _error_message(error: Exception) -> bytes:
    return pickle.dumps(((), None, None, (), Portable(error)))


def _act_as_torchs_worker(dataset: Any, identity: WorkerIdentity) -> None:
    """Be to the user's code what one of torch's workers is."""
    # Ctrl-C reaches the whole process group, and the main process decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The loop's handler may save a checkpoint.
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()

    torch.set_num_threads(1)
    worker, num_workers, base_seed, restarts = identity
    number = worker + restarts * num_workers  # A replacement must not repeat old draws.
    seed = base_seed + number
    random.seed(seed)
    torch.manual_seed(seed)
    seed_every_device()
    entropy = [number, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    # Torch has no public way to set what get_worker_info() returns.
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=num_workers, seed=seed, dataset=dataset
    )
    # glibc returns freed memory to the system, and faults it in again for the next batch, unless
    # it has seen a block as large as this one freed. The block is never touched.
    np.empty(_HEAP_HINT, np.uint8)


@contextmanager
def worker_info_as(shown: Any) -> Iterator[None]:
    """Meanwhile, `get_worker_info()` returns that."""
    info, torch_worker._worker_info = torch_worker._worker_info, shown
    try:
        yield
    finally:
        torch_worker._worker_info = info


def _follow_parent(pid: int) -> None:
    """End with the main process, even if the dataset is blocked."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while not wait([parent.sentinel], 1.0) and os.getppid() == pid:
        pass
    os._exit(0)


class Response(NamedTuple):
    """A worker's reply, or its error."""

    batch: ReceivedBatch | list[Any] | None = None
    """Still encoded, or pinned and in the list that `Result.holder` will be."""
    size: int = 0
    update: Any = None
    note: Any = None
    timings: tuple[float, ...] = ()
    error: BaseException | None = None

    def holder(self) -> list[Any]:
        assert self.batch is not None
        return self.batch if isinstance(self.batch, list) else [self.batch.open()]


class Worker:
    """The main process's end of one worker."""

    def __init__(
        self, context: Any, options: Options, reader: Reader, identity: WorkerIdentity
    ) -> None:
        self.identity, self._parent = identity, os.getpid()
        self.started, self.gone, self.last_message_at = False, False, time.monotonic()
        self.inbox: deque[Response] = deque()
        self._start: tuple[Any, ...] = ()
        offsets = {}
        if context.get_start_method() == "fork":
            finish_reads()  # They move the offsets.
            offsets = open_files.offsets_for_reading(options.dataset)
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, blocking=False)
        self._receiver = Receiver(self.channel.detach)
        self._stacks, their_stacks = socket.socketpair()
        with theirs, their_stacks, _ctrl_c_held_back():
            arguments = (reader, options, identity, theirs, their_stacks, offsets)
            self.process = context.Process(target=_run_worker, args=arguments, daemon=True)
            self.process.start()

    def fileno(self) -> int:
        return self.channel.socket.fileno()

    def start_from(self, state: Any) -> None:
        """The reader is told with its next work."""
        self._start = (state,)

    def ask(self, work: Any, alone: bool) -> None:
        self.channel.send(dumps((work, alone, self._start)))
        self._start = ()

    def receive(self, pin: Callable[[Any], Any] | None) -> None:
        """Put what has arrived in the inbox."""
        try:
            messages = self.channel.receive()
        except (EOFError, OSError):
            self.gone = True
            return
        for message in messages:
            if message != HEARTBEAT:
                self.inbox.append(self._response(message, pin))
        self.started, self.last_message_at = True, time.monotonic()

    def _response(self, message: bytearray, pin: Callable[[Any], Any] | None) -> Response:
        try:
            batches, update, note, timings, error = pickle.loads(message)
            received = [self._receiver.accept(EncodedBatch(*encoded)) for encoded in batches]
            if error is not None:
                return Response(error=error)
            own = received[-1]  # Any before it were made ahead, and then given up.
            batch = own if pin is None else [pin(own.open())]
            return Response(batch, own.size, update, note, timings)
        except Exception as error:
            return Response(error=error)

    def stacks(self) -> str:
        """Where it is, as Python prints a stack: once for each place at which threads are."""
        dumped = b""
        if _SHOW_STACKS is not None and self.started and self.process.is_alive():
            os.kill(self.process.pid, _SHOW_STACKS)
            while readable([self._stacks], 0.1 if dumped else 1.0):
                if not (part := self._stacks.recv(2**16)):
                    break
                dumped += part
        threads = dumped.decode(errors="replace").split("\n\n")
        return "\n\n".join({text.partition("\n")[2]: text for text in threads}.values()).strip()

    def is_dead(self) -> bool:
        """A dead worker's channel stays open if a process that it started has inherited it."""
        return not self.process.is_alive() and not readable([self], 0)

    def end(self, grace: float) -> str:
        """Make sure that the process is gone, and say what became of it."""
        self.gone, code = True, None
        self.channel.close()
        self._stacks.close()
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
    notify: Callable[[], None] = lambda: None,
) -> None:
    """Wait for news from any of the workers, and receive it."""
    try:
        ready = readable([worker for worker in workers if not worker.gone], timeout)
    except (ValueError, OSError):  # Another thread has just ended one.
        return
    for worker in ready:
        worker.receive(pin)
        notify()


def end_all(workers: list[Worker | None]) -> None:
    running = [worker for worker in workers if worker is not None]
    workers.clear()
    for worker in running:
        worker.channel.close()
    deadline = time.monotonic() + _GRACE
    for worker in running:
        worker.end(max(deadline - time.monotonic(), 0))
