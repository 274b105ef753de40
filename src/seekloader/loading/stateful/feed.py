"""The feed that saves a map-style dataset's own state with the loader's."""

import copy
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

from seekloader.core import state as format_
from seekloader.core.errors import StateError
from seekloader.core.history import Place
from seekloader.core.state import START_OVER, State, damaged
from seekloader.loading.engine import Engine
from seekloader.loading.indexed import IndexedFeed
from seekloader.loading.options import Options
from seekloader.loading.passes import Pass
from seekloader.loading.settings import Settings
from seekloader.loading.stateful.engines import (
    Copy,
    Held,
    StatefulInProcess,
    StatefulWorkers,
    snapshot,
)
from seekloader.plain import from_plain, to_plain
from seekloader.samplers.adopt import Adopted


class StatefulFeed(IndexedFeed):
    def __init__(self, adopted: Adopted, loader: Any) -> None:
        super().__init__(adopted, loader.in_order)
        self._dataset, self._settings = loader.dataset, Settings(loader)
        self._name, self._persistent = type(loader.dataset).__name__, loader.persistent_workers
        self._held = Held()
        self._before_peek: tuple[Place, Held, bytes] | None = None

    @property
    def per_rank(self) -> bool:
        return self.topology.world_size > 1

    def batches(self, options: Options) -> Iterator[Any]:
        return _Pass(self, options)

    def make_engine(self, options: Options) -> Engine:
        if not options.num_workers:
            return StatefulInProcess(options, self._held)
        identity = (self.seed, self.tracker.ledger.progress.cursor.epoch, self.topology.rank)
        return StatefulWorkers(options, identity, self._held)

    def prepare(self, options: Options) -> None:
        """A pass is about to plan its batches from the cursor on."""
        ledger = self.tracker.ledger
        held, main = self._at(ledger.progress.cursor)
        if held is not self._held:
            self.prefetch.stop()
            self._held = held
        if main != snapshot(self._dataset):
            self._dataset.load_state_dict(pickle.loads(main))
        held.midway = None if options.num_workers else main
        peek = (ledger.progress.cursor, copy.deepcopy(held), main)
        self._before_peek = peek if ledger.progress.peeking else None

    def state_dict(self) -> dict[str, Any]:
        state = format_.decode(super().state_dict())
        held, main = self._at(state.place)
        workers = sorted(held.workers.items())
        record = {
            "main": to_plain(pickle.loads(main)),
            "workers": [[n, own.epoch, to_plain(pickle.loads(own.state))] for n, own in workers],
            "num_workers": self._settings.num_workers,
            "turn": held.turn if state.place.position else 0,
            "moves": held.moves,
        }
        rank, world_size = self.topology.rank, self.topology.world_size
        entry = state.of_rank(rank) or {"rank": rank, "world_size": world_size}
        return format_.encode(state._replace(ranks=({**entry, "dataset": record},)))

    def load_state_dict(self, state: Any, **lacking: Any) -> None:
        held, main = Held(), None
        if format_.is_state(state):
            held, main = self._read(format_.decode(state))
        before = snapshot(self._dataset)
        try:
            if main is not None:  # first, because the dataset's length may depend on it
                self._load(main)
            super().load_state_dict(state, **lacking)
        except Exception:
            if main is not None:
                self._dataset.load_state_dict(pickle.loads(before))
            raise
        self.prefetch.stop()
        self._held, self._before_peek = held, None

    def _at(self, place: Place) -> tuple[Held, bytes]:
        """The workers' states and this process's, for a pass that goes on from `place`."""
        held, peek = self._held, self._before_peek
        if peek is not None and peek[0][:3] == place[:3] and self.last_batch is not None:
            return copy.deepcopy(peek[1]), peek[2]
        if not (place.position or self._persistent) and held.workers:
            held = Held(moves=held.moves)  # New workers copy the dataset from this process.
        return held, snapshot(self._dataset)

    def _load(self, main: Any) -> None:
        try:
            self._dataset.load_state_dict(main)
        except Exception as error:
            raise StateError(f"{self._name} refused its saved state: {error!r}") from error

    def _read(self, state: State) -> tuple[Held, Any]:
        entries = [entry for entry in state.ranks if "dataset" in entry]
        if not entries:
            return Held(), None
        topology, then = self.topology, entries[0]["world_size"]
        own = state.of_rank(topology.rank) if then == topology.world_size else None
        held, main, workers = _read_record((own or entries[0]).get("dataset"))
        records = [_read_record(entry["dataset"]) for entry in entries]
        alike = all(e["dataset"]["main"] == entries[0]["dataset"]["main"] for e in entries)
        if own is None and (any(record[0].moves for record in records) or not alike):
            if then == topology.world_size:
                raise StateError(
                    f"{self._name} has a state of its own on each rank, and this state holds that "
                    f"of rank {entries[0]['rank']} but not of rank {topology.rank}. Save "
                    "loader.state_dict() on every rank, and give each its own back; with "
                    f"torch.distributed.checkpoint, use a key for each. {START_OVER}"
                )
            self._other_layout(state, f"world size {then}")
            return Held(moves=True), None
        if held.moves and workers != self._settings.num_workers:
            if state.place.position or held.workers:
                self._other_layout(state, f"num_workers={workers}")
            return Held(moves=True), main
        return held, main

    def _other_layout(self, state: State, then: str) -> None:
        cause = f"Reading changes {self._name}'s own state, so each rank and worker has its own"
        if state.place.position:
            raise StateError(
                f"{cause}. Finish the epoch with {then}, as it was saved; a state saved between "
                f"epochs loads on any layout. {START_OVER}"
            )
        warnings.warn(f"{cause}. Those saved with {then} are left behind.", stacklevel=2)


class _Pass(Pass):
    _feed: StatefulFeed

    def _replan(self) -> None:
        self._feed.prepare(self._options)
        super()._replan()


def _read_record(record: Any) -> tuple[Held, Any, int]:
    try:
        workers = {
            int(number): Copy(int(epoch), pickle.dumps(from_plain(own)))
            for number, epoch, own in record["workers"]
        }
        held = Held(workers, int(record["turn"]), moves=bool(record["moves"]))
        return held, from_plain(record["main"]), int(record["num_workers"])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise damaged("its record of the dataset cannot be read") from error
