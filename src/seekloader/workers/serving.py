"""What a worker process does: take work from its channel, and send replies back."""

import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from seekloader.workers import collate
from seekloader.workers.failures import Portable, explain
from seekloader.workers.reader import Reader
from seekloader.workers.transport.channel import Channel, readable
from seekloader.workers.transport.parcels import Parcel, Sender

BEAT = b""
"""The message that says only that the worker is alive."""
_BEAT_EVERY = 0.05
_HEAP_HINT = 31 * 2**20


class Role(NamedTuple):
    """Who a worker is among its loader's."""

    id: int
    num_workers: int
    base_seed: int
    restarts: int = 0


def serve(
    reader: Reader, dataset: Any, init: Callable[[int], None] | None, role: Role, end: socket.socket
) -> None:
    """The whole life of a worker."""
    _settle_in(dataset, role)
    channel = Channel(end, blocking=True)
    server, failure = _Server(reader, channel), None
    server.beat()
    try:
        if init is not None:
            init(role.id)
    except Exception as error:
        failure = pickle.dumps(((), None, None, Portable(explain(error, "in worker_init_fn"))))
    with suppress(EOFError), closing(reader):
        while True:
            while reader.idle() and not readable([end], 0):
                pass
            for message in channel.receive():
                channel.send(failure or server.answer(*pickle.loads(message)))
                if channel.broken:
                    return


class _Server:
    """The reader's `Port`."""

    def __init__(self, reader: Reader, channel: Channel) -> None:
        self._reader, self._channel, self._beaten_at = reader, channel, -_BEAT_EVERY
        self._sender = Sender(channel.attach if hasattr(socket, "send_fds") else None)
        self._unsent: deque[Parcel] = deque()
        collate.install(self._sender)

    def keep(self, batch: Any, fresh: bool) -> Parcel:
        self._unsent.append(self._sender.pack(batch))
        return self._unsent[-1]

    def beat(self) -> None:
        if (now := time.monotonic()) > self._beaten_at + _BEAT_EVERY:
            self._beaten_at = now
            self._channel.send(BEAT)

    def answer(self, work: Any, *start: Any) -> bytes:
        try:
            if start:
                self._reader.start(*start)
            batch, update, note = self._reader.read(work, self)
            try:
                parcel = batch if type(batch) is Parcel else self.keep(batch, True)
            except Exception as error:
                raise explain(error, f"while sending {self._reader.name(work)}")  # noqa: B904
        except Exception as error:
            return pickle.dumps(((), None, None, Portable(error)))
        # The receiver must get every parcel, in order, to free the memory of those given up.
        parcels = [self._unsent.popleft()]
        while parcels[-1] is not parcel:
            parcels.append(self._unsent.popleft())
        return pickle.dumps(([*map(tuple, parcels)], update, note, None))


def _settle_in(dataset: Any, role: Role) -> None:
    """Be to the user's code what one of torch's workers is."""
    # Ctrl-C reaches the whole process group, and the main process decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The loop's handler may save a checkpoint.
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()

    torch.set_num_threads(1)
    worker, num_workers, base_seed, restarts = role
    number = worker + restarts * num_workers  # A replacement must not repeat old draws.
    seed = base_seed + number
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [number, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    # Torch has no public way to set what get_worker_info() returns.
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=num_workers, seed=seed, dataset=dataset
    )
    # glibc returns freed memory to the system, and faults it in again for the next batch, unless
    # it has seen a block as large as this one freed. The block is never touched.
    np.empty(_HEAP_HINT, np.uint8)


def _follow_parent(pid: int) -> None:
    """End with the main process, even if the dataset is blocked."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while not wait([parent.sentinel], 1.0) and os.getppid() == pid:
        pass
    os._exit(0)
