"""A look at the first rows of a Hugging Face pipeline, before a loader splits it by lanes.

The stages do not say what a user's function does with its rows, and lanes call it shard by shard
and in many processes. So it is tried. A look can only send the loader to deal the rows, which is
right for any function. An error is left for the pass that meets it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from itertools import islice
from statistics import median
from typing import Any

from seekloader.objects.variables import Variables
from seekloader.seeding.rng import Borrowed, Seeder
from seekloader.sharded.branches import Branch, Interleaved, Shard, is_filter, joined, numbered
from seekloader.sources.fingerprints import fingerprint, row_fingerprints

_ROWS, _SHARDS, _SOURCES = 64, 8, 64
_LEAST_PACKS = 16  # of a shard, since its end may cost one


def suits_lanes(shards: Sequence[Shard], ending: Callable[[Branch], int]) -> bool:
    """Whether the stages before a branch's `ending` give by shards what they give otherwise."""
    looks = [_Look(own, ending(own[0].branch)) for own in _first_shards(shards)]
    looks = [look for look in looks if look.functions][:_SOURCES]
    variables = Variables([look.functions for look in looks])
    for look in looks:
        with suppress(Exception), Borrowed():
            if not look.suits_lanes():
                variables.restore()  # A filter that remembers must not take these rows for seen.
                return False
    return True


def filtered_rows(shards: Sequence[Shard]) -> list[int]:
    """Digests of the first rows that filters keep, to show one that goes by the rank."""
    digests: list[int] = []
    for shard, *_ in _first_shards(shards):
        places = [place for place, stage in enumerate(shard.branch) if is_filter(stage)]
        if places and len(digests) < _SOURCES:
            with suppress(Exception), Borrowed():
                rows = _first_rows(shard, places[-1] + 1, 4)
                digests.append(fingerprint(rows, whole=True).discrete)
    return digests


class _Look:
    """The first rows of one source, which are read once and given to its stages several times."""

    def __init__(self, shards: list[Shard], ending: int) -> None:
        self._shards, self._stages = shards, shards[0].branch[:ending]
        self._has_tables = hasattr(self._stages[0], "generate_tables_fn")
        self._reads = "generate_tables_fn" if self._has_tables else "generate_examples_fn"
        self.functions = [(s.function, s.fn_kwargs) for s in self._stages if hasattr(s, "function")]

    def suits_lanes(self) -> bool:
        head, stages = self._head(), self._stages
        whole, mixed = self._run(stages, [head])
        prints = row_fingerprints(whole)
        if mixed not in (None, len(whole)):
            return False  # Lanes would count the sources' shares in other rows.
        if row_fingerprints(self._run(stages, [head])[0]) != prints:
            return False  # A function remembers its rows, or draws without a seed.
        batched = [n for n, stage in enumerate(stages) if getattr(stage, "batched", False)]
        if not batched:
            return True
        half = len(head) // 2 + 1
        apart, _ = self._run(stages, [head[:1], head[1:half], head[half:]])
        if whole and row_fingerprints(apart) == prints:
            return True
        # Rows depend on their neighbours, which are others in a shard than after a shuffle.
        if len(whole) == len(self._run(stages[: batched[0]], [head])[0]) > 0:
            return False  # It pads or mixes them.
        packs = (_first_rows(shard, len(stages), _LEAST_PACKS) for shard in self._shards[:3])
        return median(map(len, packs)) == _LEAST_PACKS

    def _head(self) -> list[tuple[Any, Any]]:
        generate = getattr(self._stages[0], self._reads)
        pairs = (pair for shard in self._shards for pair in generate(**shard.arguments))
        if self._has_tables:
            pairs = ((key, table.slice(n, 1)) for key, table in pairs for n in range(len(table)))
        return [self._copy(pair) for pair in islice(pairs, _ROWS)]

    def _copy(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        return pair if self._has_tables else deepcopy(pair)

    def _run(self, stages: Branch, parts: list[list[Any]]) -> tuple[list[Any], int | None]:
        """What comes out if each part is a shard, and how many rows an interleaving has weighed."""
        Seeder(0, 0, "look").seed(0)
        leaf, rows, first = copy(stages[0]), [], 0
        for part in parts:
            setattr(leaf, self._reads, lambda part=part, **_: map(self._copy, part))
            own = joined((leaf, *stages[1:]), self._shards[0])
            own[-1]._init_state_dict()
            numbered(own, [first] * len(self._shards[0].first_rows))
            rows += [row for _, row in own[-1]]
            first += len(part)
        mixed = Interleaved.weighed(own)
        return rows, mixed[0].rows if mixed else None


def _first_rows(shard: Shard, stages: int, most: int) -> list[Any]:
    Seeder(0, 0, "look").seed(0)
    last = joined(shard.branch[:stages], shard)[-1]
    last._init_state_dict()
    return [row for _, row in islice(last, most)]


def _first_shards(shards: Sequence[Shard]) -> list[list[Shard]]:
    """A few of each branch."""
    found: dict[int, list[Shard]] = {}
    for shard in shards:
        if len(own := found.setdefault(id(shard.branch), [])) < _SHARDS:
            own.append(shard)
    return list(found.values())
