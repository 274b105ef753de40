"""Making a batch of one step's rows."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from seekloader.objects.values import copy_of
from seekloader.orders.dealing import Layout, RankSlice, Step, deal
from seekloader.seeding.rng import Seeder, get_streams, set_streams
from seekloader.sources.fingerprints import bytes_in, row_fingerprints
from seekloader.workers.collate import makes_copies, quicker
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext

_MOST_KEPT = 2**24  # bytes of a chunk whose rows a worker keeps, in case the batch size changes


class _Dealable(NamedTuple):
    """A chunk as an epoch of one step, to be dealt like any other."""

    rows: list[Any]
    length: None = None

    def reach(self, position: int) -> int:
        return min(position, len(self.rows))

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        return ()

    def take(self, positions: range) -> list[Any]:
        return self.rows[positions.start : positions.stop : positions.step]


def deal_rows(rows: list[Any], layout: Layout, rank: int) -> RankSlice | None:
    """A rank's part of one step's rows. None if it has none."""
    is_short = len(rows) < layout.batch_size * layout.world_size
    if is_short and layout.drop_last:
        return None
    return deal(_Dealable(rows), Step(0, len(rows), is_short), layout, rank % layout.world_size)


class Collator:
    """Calls `collate_fn` under a seed, and learns whether rows can be collated a second time."""

    def __init__(
        self,
        options: Options,
        context: ReadContext,
        in_worker: bool,
        seeder: Seeder,
        read_seeder: Seeder,
        seeds_owned: bool,
    ) -> None:
        self.has_probed = False
        self.keep_rows: Callable[[list[Any]], list[Any]] | None = _shallow_copies
        """What makes rows safe from `collate_fn`. None if that would cost too much."""
        self._options, self._context, self._in_worker = options, context, in_worker
        self._seeder, self._read_seeder = seeder, read_seeder
        given = options.collate_fn
        self._collate_fn = options.timed(quicker(given) if options.batching else given)
        self._fresh = makes_copies(given) and options.batching
        self._is_safe = self._fresh and not in_worker  # Nothing can write into its batches.
        self._may_change_rows = given is not default_collate
        is_object = not isinstance(given, FunctionType)
        self._may_make_generator = is_object and seeds_owned and options.rng is not None

    def collate(self, rows: list[Any], place: int, reseed: bool) -> Any:
        """Unless it is to `reseed`, its draws follow those that the rows were read with."""
        if reseed and self._options.rng is not None:
            self._seeder.seed(place)
        given = rows if self._options.batching else rows[0]
        try:
            if self._may_make_generator:
                batch = self._collate_first(given, place, reseed)
            else:
                batch = self._collate_fn(given)
        except StopIteration as error:
            raise RuntimeError("collate_fn raised StopIteration") from error
        return batch if self._is_safe else self._context.keep(batch, self._fresh)

    def _collate_first(self, given: Any, place: int, reseeded: bool) -> Any:
        """Some collators make their generator at their first call. That call is made again."""
        noise, streams = self._options.noise, get_streams()
        known, spare = len(noise.found()), self.copy(given)
        batch, self._may_make_generator = self._collate_fn(given), False
        noise.forget()
        if len(noise.found()) <= known:
            return batch
        (self._seeder if reseeded else self._read_seeder).seed(place)
        set_streams(streams)
        return self._collate_fn(spare)

    def probe(self, rows: list[Any], own: list[Any], place: int, reseed: bool) -> Any:
        """Collate this rank's `own` among the first `rows`, and choose how to keep rows."""
        fits = not self._in_worker or bytes_in(rows[0]) * len(rows) <= _MOST_KEPT
        watched = rows.copy() if fits and self._may_change_rows else []
        copies, before = _shallow_copies(watched), row_fingerprints(watched)
        batch, self.has_probed = self.collate(own, place, reseed), True
        if fits and row_fingerprints(watched) == before:
            self.keep_rows = list.copy
        elif not fits or row_fingerprints(copies) != before:
            self.keep_rows = None
        return batch

    def collate_kept(self, rows: list[Any], place: int) -> Any:
        """A worker may have to collate these rows again, so they must stay as they are."""
        is_at_risk = self._in_worker and self._may_change_rows
        return self.collate(self.copy(rows) if is_at_risk else rows, place, reseed=True)

    def copy(self, rows: Any) -> Any:
        return copy_of(rows, shared=self._options.dataset)


def _shallow_copies(rows: list[Any]) -> list[Any]:
    """Enough for a `collate_fn` that takes a label out of each row."""
    return [row.copy() if type(row) in (dict, list) else row for row in rows]
