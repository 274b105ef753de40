"""Taking one lane's rows out of a shard that it shares, and can only iterate over."""

import sys
from collections.abc import Iterator
from itertools import chain, compress, cycle, filterfalse, islice, repeat
from operator import length_hint
from time import perf_counter
from typing import Any

from seekloader.sharded.slots import Part
from seekloader.sources.fingerprints import fingerprint

PASSING = object()
"""It comes in place of a row, so that a long run of other lanes' rows is not taken for a hang."""

_SLICE = 0.002  # seconds between two of those
_MOST_PASSED = 1024  # rows between two, in case quick ones are followed by slow ones
_END = object()


class PartRows:
    """A lane may have one row in thousands, so none of our Python runs for the others."""

    def __init__(self, rows: Iterator[Any], part: Part, compared: int) -> None:
        """The first `compared` rows give the `digest`."""
        self._ticks, self._digests = repeat(True, sys.maxsize), list[int]()
        if compared:
            rows = chain.from_iterable(_digesting(rows, compared, self._digests))
        self.own = _own(compress(rows, self._ticks), part)
        """The lane's rows, and `PASSING`."""

    @property
    def count(self) -> int:
        """All rows that `read` has given, up to its end or an error."""
        return sys.maxsize - length_hint(self._ticks)

    @property
    def digest(self) -> int | None:
        """The same for all lanes that share the shard. None until those rows have been read."""
        return self._digests[0] if self._digests else None


def _digesting(rows: Iterator[Any], count: int, digests: list[int]) -> Iterator[Iterator[Any]]:
    head: list[Any] = []
    yield filterfalse(head.append, islice(rows, count))
    found = fingerprint(head, whole=True)
    digests.append(found.discrete or found.floats)
    head.clear()
    if found.rows == count:  # An iterator that has ended might begin again.
        yield rows


def _own(rows: Iterator[Any], part: Part) -> Iterator[Any]:
    own, pace = part.among(0, part.period), 1
    gaps = [*(own[1:] - own[:-1]).tolist(), int(own[0] + part.period - own[-1])]
    for gap in chain([int(own[0]) + 1], cycle(gaps)):
        while gap:
            count, began = min(gap, pace), perf_counter()
            if (row := next(islice(rows, count - 1, None), _END)) is _END:
                return
            is_quick = perf_counter() - began < _SLICE
            pace = min(pace + count, _MOST_PASSED) if is_quick else count // 8 + 1
            gap -= count
            yield PASSING if gap else row
