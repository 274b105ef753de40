"""What a worker process does: take requests from its channel, and send batches back."""

import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from seekloader.loading import collate
from seekloader.loading.channel import Channel
from seekloader.loading.failures import Portable, explain
from seekloader.loading.fetch import Fetcher, Request, batch_name
from seekloader.loading.transport import Sender

HELLO = b""
_HEAP_HINT = 31 * 2**20


class Role(NamedTuple):
    """Who a worker is among its loader's."""

    id: int
    num_workers: int
    base_seed: int
    restarts: int = 0


class Host(Dataset[Any]):
    """Carries a worker's equipment into its process, in the place of a dataset."""

    def __init__(
        self, fetch: Fetcher, init: Callable[[int], None] | None, role: Role, end: socket.socket
    ) -> None:
        self.fetch, self.init, self.role, self.end = fetch, init, role, end


def serve(_: int) -> None:
    """The `worker_init_fn` that torch is given. It returns only by ending the process."""
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, Host)
    host = info.dataset
    channel = Channel(host.end, blocking=True)
    try:
        _settle_in(info, host)
        sender = Sender(channel.attach if hasattr(socket, "send_fds") else None)
        collate.install(sender)
        channel.send(HELLO)
        failure = None
        try:
            if host.init is not None:
                host.init(host.role.id)
        except Exception as error:
            failure = Portable(explain(error, "in worker_init_fn"), host.role.id)
        while True:
            for message in channel.receive():
                request = Request(*pickle.loads(message))
                reply = (None, failure) if failure else _reply(host, sender, request)
                channel.send(pickle.dumps(reply))
                if channel.broken:
                    raise EOFError
    except EOFError:
        raise SystemExit(0) from None
    except Exception as error:
        # Torch would keep the error for a reader of its own queue, and there is none.
        raise SystemExit(f"A seekloader worker failed: {error!r}") from error


def _reply(host: Host, sender: Sender, request: Request) -> tuple[Any, Any]:
    """(parcel, replaced rows), or (None, error)."""
    worker = host.role.id
    try:
        batch, replaced = host.fetch(request)
        try:
            parcel = sender.pack(batch)
        except Exception as error:
            raise explain(error, f"while sending {batch_name(request)}")  # noqa: B904
    except Exception as error:
        return None, Portable(error, worker)
    return tuple(parcel), [row._replace(error=Portable(row.error, worker)) for row in replaced]


def _settle_in(info: Any, host: Host) -> None:
    """Torch has set this process up as a loader's only worker. Make it one among the others."""
    worker, num_workers, base_seed, restarts = host.role
    number = worker + restarts * num_workers  # A replacement must not repeat old draws.
    seed = base_seed + number
    facts = {"id": worker, "num_workers": num_workers, "seed": seed, "dataset": host.fetch.dataset}
    for name, value in facts.items():
        object.__setattr__(info, name, value)
    random.seed(seed)
    torch.manual_seed(seed)
    entropy = [number, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))

    # Ctrl-C reaches the whole process group, and the main process decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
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
