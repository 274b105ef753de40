"""From a rank's samples to its batch: padding, collating and pinning."""

from contextlib import nullcontext
from copy import copy
from typing import Any

from torch.utils.data import default_collate, default_convert

from seekloader.orders.dealing import Layout
from seekloader.seeding.rng import Borrowed, Seeder
from seekloader.sharded.steps import Taken
from seekloader.sharded.stream import ShardedStream
from seekloader.workers import collate
from seekloader.workers.collate import Pinner
from seekloader.workers.failures import explain
from seekloader.workers.options import Options


class Batcher:
    """It runs in the main process, since a batch has samples from several workers."""

    def __init__(
        self, stream: ShardedStream, options: Options, layout: Layout, seeder: Seeder
    ) -> None:
        self._stream, self._options, self._seeder = stream, options, seeder
        self._collate = collate.quicker(options.collate_fn)
        self._draws = options.rng is not None and options.collate_fn not in (
            default_collate,
            default_convert,
        )
        self._pin = Pinner() if options.pin_memory else None
        self._pads = layout.drop_last or (layout.world_size > 1 and layout.tail == "pad")
        self._spares: list[tuple[int, Any]] = []

    def batch(self, taken: Taken, step: int) -> tuple[Any, list[int]]:
        """The batch, and its turns with those of padding last. It has none if there is no batch."""
        turns, samples = list(taken.turns), list(taken.samples)
        if self._pads:
            if samples:  # Copies, since collate_fn may take a sample apart.
                self._spares = list(zip(turns, map(copy, samples), strict=True))
            for number in range(taken.size - len(samples)):
                self._spares = self._spares or [(-1, self._any_sample())]
                turn, sample = self._spares[number % len(self._spares)]
                turns.append(turn)
                samples.append(copy(sample))
        if not samples:
            return None, turns
        try:
            with Borrowed() if self._draws else nullcontext():
                if self._draws:
                    self._seeder.seed(turns[0])
                batch = self._collate(samples if self._options.batching else samples[0])
        except Exception as error:
            raise explain(error, f"while collating the batch of step {step}")  # noqa: B904
        return batch if self._pin is None else self._pin(batch), turns

    def _any_sample(self) -> Any:
        """For a rank that must pad before it has had a sample to repeat."""
        failure: Exception = ValueError("No shard has a sample to pad a batch with.")
        with Borrowed():
            self._seeder.seed(-1)
            for source in self._stream._sources:
                for shard in reversed(source.shards):
                    try:
                        for sample in source.samples(shard):
                            return sample if source.transform is None else source.transform(sample)
                    except Exception as error:  # The rank that reads the shard will report it.
                        failure = error
        raise failure
