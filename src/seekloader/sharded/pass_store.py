"""The keys under which the ranks of one pass talk, and the check that they read the same."""

import json
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from itertools import count

from seekloader.ranks.store import SharedKeys, shared_keys
from seekloader.ranks.topology import Topology
from seekloader.sharded.windows import Anchor, Extent

_POSTED = 8  # anchors of a lane, since a rank that takes it over may be behind
LOOK = 3
"""Batches that one rank may take by itself."""


def other_samples(lane: int) -> RuntimeError:
    return RuntimeError(
        f"read() has given the ranks different numbers of samples in the shards of lane {lane}, "
        "which they share, so samples would be lost and repeated. It must give the same samples of "
        "a shard on every rank, and a shard that is passed over must fail on all of them. Retry a "
        "read that may fail by chance inside read(), and resume from the last checkpoint."
    )


def check_same_start(digest: int, other: int) -> None:
    if digest != other:
        raise RuntimeError(
            "Several lanes share a shard, each taking its own part, but read() has given them "
            "other samples of it, or in another order, so some would be lost and others repeated. "
            "It must give the same each time: shuffle there with the global generators, which are "
            "seeded, and keep whatever else differs in transform. If the rows are the same, pass "
            "checks=False."
        )


def read_all(keys: SharedKeys, names: list[str]) -> list[str | None]:
    """In two requests, unless some are missing."""
    if keys.store.check(names):
        return [value.decode() for value in keys.store.multi_get(names)]
    return [keys.read(name) for name in names]


class _Passes:
    """One process's passes of one name."""

    def __init__(self) -> None:
        self.kept = 0
        self.open: weakref.WeakValueDictionary[int, PassStore] = weakref.WeakValueDictionary()
        """Those that may yet turn out to be looks."""


_passes: "weakref.WeakKeyDictionary[SharedKeys, dict[int, _Passes]]" = weakref.WeakKeyDictionary()


class PassStore:
    """`name` stands for the stream, its seed and the place at which the pass begins.

    Nothing tells two streams with the same shard names apart, so passes are paired by their order:
    the n-th of a name meets the other ranks' n-th. A look at the data, which one rank may take by
    itself, gives its number back. So what is posted in a pass's first steps may be of another.
    """

    def __init__(self, ranks: Topology, keys: SharedKeys, name: int) -> None:
        self._ranks = ranks
        self._passes = passes = _passes.setdefault(keys, defaultdict(_Passes))[name]
        self._seat = next(number for number in count() if number not in passes.open)
        self._name = f"lanes/{name:x}/{passes.kept}.{self._seat}"
        passes.open[self._seat] = self
        self._steps, self._is_kept = 0, False
        self._extents: dict[tuple[int, int], Extent] = {}
        self._unchecked: set[tuple[int, int]] = set()
        self._standing: dict[tuple[int, int], Extent] = {}
        self._starts: dict[int, int] = {}  # digests that have yet to be compared
        self._anchors: dict[tuple[int, int], deque[Anchor]] = {}
        self._unposted: set[tuple[int, int]] = set()

    def keys(self) -> SharedKeys | None:
        """It is looked up anew, since the first may have been that of an earlier start."""
        keys = shared_keys(self._ranks)
        return keys and keys.under(self._name)

    def leave(self) -> None:
        if self._passes.open.get(self._seat) is self:
            del self._passes.open[self._seat]

    def note(self, source: int, lane: int, extent: Extent) -> None:
        """This rank has read so far in a lane that others may read too."""
        if self._extents.get((source, lane)) != extent:
            self._extents[source, lane] = extent
            self._unchecked.add((source, lane))

    def note_anchor(self, source: int, lane: int, anchor: Anchor) -> None:
        """For a rank that takes this lane up: at an epoch's end, or with another batch size."""
        kept = self._anchors.setdefault((source, lane), deque(maxlen=_POSTED))
        while kept and kept[-1].first >= anchor.first:
            kept.pop()
        kept.append(anchor)
        self._unposted.add((source, lane))

    def anchor(self, source: int, lane: int, floor: int) -> Anchor | None:
        """The latest before `floor` that some rank has posted."""
        with suppress(RuntimeError):  # The process that served the store has ended.
            if (keys := self.keys()) and (post := keys.read(f"anchors/{source}/{lane}")):
                anchors = map(Anchor._make, json.loads(post))
                return max((anchor for anchor in anchors if anchor.first <= floor), default=None)
        return None

    def note_start(self, visit: int, digest: int) -> None:
        """This rank has begun a shard of which others may read other parts."""
        self._starts[visit] = digest

    def step(self, last: bool) -> None:
        """Before a batch is handed over. Raise if another rank has read other samples."""
        self._steps += 1
        if not self._is_kept and self._steps > (1 if last else LOOK):
            self.leave()
            self._passes.kept += 1
            self._is_kept = True
        if not self._is_kept:
            return
        for key in sorted(self._unchecked):
            if not self._agrees(key):
                raise other_samples(key[1])
            self._unchecked.discard(key)
        for visit, digest in list(self._starts.items()):
            check_same_start(digest, self._first_start(visit, digest))
            del self._starts[visit]
        with suppress(RuntimeError):
            while self._unposted and (keys := self.keys()) is not None:
                source, lane = key = self._unposted.pop()
                keys.store.set(f"anchors/{source}/{lane}", json.dumps([*self._anchors[key]]))

    def _first_start(self, visit: int, digest: int) -> int:
        with suppress(RuntimeError):  # The process that served the store has ended.
            if (keys := self.keys()) is not None:
                return int(keys.first(f"start/{visit:x}", str(digest)))
        return digest

    def _agrees(self, key: tuple[int, int]) -> bool:
        """The furthest extent stands, and each rank holds its own against that."""
        own, name = self._extents[key], f"read/{key[0]}/{key[1]}"
        with suppress(RuntimeError):  # The process that served the store has ended.
            while (keys := self.keys()) is not None:
                seen = self._standing.get(key)
                if seen is not None and not own.fits(seen):
                    return False
                furthest, expected = max(own, seen or own), json.dumps(seen) if seen else ""
                found = keys.store.compare_set(name, expected, json.dumps(furthest))
                self._standing[key] = Extent(*json.loads(found))
                # A store that lacks the key answers with what was expected.
                if self._standing[key] in (furthest, seen):
                    break
        return True
