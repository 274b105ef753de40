"""Running the lanes: in this process, or one in each of torch's worker processes."""

import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from seekloader.core.keys import derive_key
from seekloader.loading import collate
from seekloader.loading.engine import unchanged
from seekloader.loading.options import Options
from seekloader.loading.streams.kinds import Kind
from seekloader.loading.streams.lane import Lane, Packet, Task
from seekloader.loading.streams.reader import announce
from seekloader.loading.transport import Receiver, Sender
from seekloader.rng import Borrowed


class Lanes(Protocol):
    def run(self, tasks: Sequence[Task]) -> Generator[Packet, None, None]:
        """The lanes' packets, each lane's in order. Close the last call's generator first."""

    def close(self) -> None:
        """Give up processes, and leave the dataset fit to be copied to new ones."""


class OneLane:
    def __init__(self, kind: Kind, options: Options) -> None:
        self.lane = Lane(kind, options)

    def run(self, tasks: Sequence[Task]) -> Generator[Packet, None, None]:
        scope = nullcontext() if self.lane.options.rng is None else Borrowed()
        packets = self.lane.run(tasks[0])
        try:
            while True:
                with scope:
                    packet = next(packets, None)
                if packet is None:
                    return
                yield packet
        finally:
            packets.close()

    def close(self) -> None:
        self.lane.rewind()


class WorkerLanes:
    def __init__(self, kind: Kind, options: Options) -> None:
        self._kind, self._options = kind, options
        self._loader: DataLoader[Any] | None = None

    def run(self, tasks: Sequence[Task]) -> Generator[Packet, None, None]:
        # This copy hears first. If it shares its epoch with the workers, they must not race.
        with nullcontext() if self._options.rng is None else Borrowed():
            announce(self._options, tasks[0].cut)
        if self._loader is None:
            self._loader = self._start(tasks)
        else:
            for queue, task in zip(self._host.queues, tasks, strict=True):
                queue.put(task)
        packets, receivers = iter(self._loader), [Receiver() for _ in tasks]
        try:
            while (packet := self._next(packets)) is not None:
                if packet.batch is not None:
                    delivery = receivers[packet.lane].accept(packet.batch)
                    packet = packet._replace(batch=delivery.open())
                    del delivery
                yield packet
        except (Exception, KeyboardInterrupt) as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the workers alive.
            self.close()
            raise
        finally:
            del packets
            if not self._options.persistent_workers:
                self.close()

    def close(self) -> None:
        self._loader = None  # Torch ends the workers when their iterator is dropped.

    def _next(self, packets: Iterator[Packet]) -> Packet | None:
        while True:
            beats = sum(self._host.beats) if self._options.timeout else 0
            try:
                return next(packets, None)
            except RuntimeError as error:
                # `timeout` is for one batch, and a replay reads many before it sends any.
                timed_out = str(error).startswith("DataLoader timed out")
                if not timed_out or sum(self._host.beats) == beats:
                    raise

    def _start(self, tasks: Sequence[Task]) -> DataLoader[Any]:
        options, generator, cut = self._options, self._options.generator, tasks[0].cut
        if options.rng is not None:
            # Without a generator, torch would draw the workers' seeds from the loop's stream.
            epoch = 0 if options.persistent_workers else cut.epoch
            key = derive_key(cut.seed, epoch, cut.draws, "workers")
            generator = torch.Generator().manual_seed(key)
        self._host = _Host(self._kind, options, tasks)
        return DataLoader(
            self._host,
            batch_size=None,
            collate_fn=unchanged,
            num_workers=options.num_workers,
            prefetch_factor=options.prefetch_factor,
            persistent_workers=True,  # A worker's memory can be claimed only while it lives.
            worker_init_fn=_init_worker,
            multiprocessing_context=options.multiprocessing_context,
            generator=generator,
            timeout=options.timeout,
            in_order=options.in_order,
        )


class _Host(IterableDataset[Packet]):
    """The first pass's tasks travel with it. Persistent workers get later ones by queue."""

    def __init__(self, kind: Kind, options: Options, tasks: Sequence[Task]) -> None:
        context = options.multiprocessing_context or torch.multiprocessing
        self.queues = [context.Queue() for _ in tasks if options.persistent_workers]
        for queue in self.queues:
            queue.cancel_join_thread()
        self.beats = context.RawArray("q", len(tasks)) if options.timeout else [0] * len(tasks)
        self.options = replace(options, multiprocessing_context=None, generator=None)
        self._kind, self._tasks = kind, tasks
        self._lane: Lane | None = None

    def __iter__(self) -> Iterator[Packet]:
        info = get_worker_info()
        assert info is not None
        number = info.id

        def beat() -> None:
            self.beats[number] += 1

        if self._lane is None:
            self._lane = Lane(self._kind, self.options, number, beat, _packer)
            task = self._tasks[number]
        else:
            self._packets.close()
            task = self.queues[number].get()
        self._packets: Generator[Packet, None, None] = self._lane.run(task)
        yield from self._packets


def _packer() -> Callable[[Any], Any]:
    """A sender for each iterator, since a receiver must get all of its parcels or none."""
    sender = Sender()
    collate.install(sender)
    return sender.pack


def _init_worker(worker_id: int) -> None:
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, _Host)
    options = info.dataset.options
    object.__setattr__(info, "dataset", options.dataset)  # User code must find its own dataset.
    if options.worker_init_fn is not None:
        options.worker_init_fn(worker_id)
