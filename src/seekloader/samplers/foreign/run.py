"""One run of a foreign sampler through an epoch, read only as far as it is needed."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from seekloader.core.errors import MAX_COUNT
from seekloader.samplers.foreign.chain import tell_epoch
from seekloader.samplers.foreign.record import Prefix
from seekloader.samplers.foreign.sampler import ForeignSampler

_BULK, _LONGEST_PULL = 1024, 65536
_START, _STOP = attrgetter("start.position"), attrgetter("stop.position")


class Pull(NamedTuple):
    """What the sampler gave at one go. It never changes, so a state can be made of it any time."""

    start: Prefix
    stop: Prefix
    items: Sequence[Any] = ()
    ends: Sequence[int] = ()
    """Where each batch ends, for a batch sampler."""
    state: Any = None
    """The sampler's own state just before."""


class Run:
    """An `Epoch` that holds the pulls from the latest step handed over to the latest planned.

    It starts under the epoch's seed; if the sampler's own `state` is given, from there, which is
    after `base`.
    """

    length = None

    def __init__(
        self,
        sampler: ForeignSampler,
        seed: int,
        epoch: int,
        state: Any = None,
        base: Prefix | None = None,
    ) -> None:
        self._sampler, self._call = sampler, sampler.caller(seed, epoch)
        self._call(tell_epoch, sampler.chain, epoch)
        self._call(sampler.set_state, state)  # after set_epoch, which may reset its position
        self._iterator: Iterator[Any] | None = None
        self._pulls: tuple[Pull, ...] = (Pull(base or Prefix(), base or Prefix()),)
        self.start = sampler.get_state()
        """The sampler's own state at the epoch's start."""
        self.exhausted = False
        self.broken = False
        """A pull is under way, or was cut short, so the sampler is not where the pulls end."""
        self.in_bulk = sampler.trusted or type(sampler.top) in (list, tuple, range)
        """Whether to read far ahead, which is quicker. Other samplers may adapt to training."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows what has been read, but cannot read on."""
        return {**self.__dict__, "_call": None, "_iterator": None, "broken": True}

    @property
    def first(self) -> int:
        """The lowest position that is still held."""
        return self._pulls[0].start.position

    @property
    def pulled(self) -> int:
        return self._pulls[-1].stop.position

    def reach(self, position: int) -> int:
        while self.pulled < position and not self.exhausted:
            self._pull(1 if self._sampler.batched else position - self.pulled)
        return min(position, self.pulled)

    def batch_ends(self, position: int, count: int) -> Sequence[int]:
        self.reach(position)
        while True:
            pulls = self._pulls[bisect_right(self._pulls, position, key=_STOP) :]
            parts = (pull.ends[bisect_right(pull.ends, position) :] for pull in pulls)
            ends = list(islice(chain.from_iterable(parts), count))
            if len(ends) == count or self.exhausted:
                return ends
            self._pull(count - len(ends))

    def take(self, positions: range) -> list[Any]:
        first = bisect_right(self._pulls, positions.start, key=_STOP)
        items: list[Any] = []
        for pull in self._pulls[first : bisect_left(self._pulls, positions.stop, key=_START)]:
            base = pull.start.position
            items += pull.items[max(positions.start - base, 0) : positions.stop - base]
        return items[:: positions.step]

    def pull_at(self, position: int) -> Pull:
        """The latest pull that starts at or before `position`."""
        pulls = self._pulls
        return pulls[max(bisect_right(pulls, position, key=_START), 1) - 1]

    def prefix(self, position: int) -> Prefix:
        """The prefix that ends at `position`, or as near to it as is held."""
        pull = self.pull_at(position)
        items = pull.items[: max(position - pull.start.position, 0)]
        return pull.start.extended(items, bisect_right(pull.ends, position))

    def release(self, position: int) -> None:
        """Forget the pulls that lie wholly before `position`, but never the latest."""
        self._pulls = self._pulls[max(bisect_right(self._pulls, position, key=_START), 1) - 1 :]

    def skip_to(self, position: int = MAX_COUNT, keep_from: int = MAX_COUNT) -> int:
        """Like `reach`, in bounded memory."""
        while self.pulled < position and not self.exhausted:
            self.reach(min(position, self.pulled + (1 if self._sampler.batched else _LONGEST_PULL)))
            self.release(min(position, keep_from))
        return min(position, self.pulled)

    def repeats(self, prefix: Prefix, keep_from: int = MAX_COUNT) -> bool:
        """Read on through `prefix`, and say whether this run began with the same samples."""
        reached = self.skip_to(prefix.position, keep_from) == prefix.position
        return reached and self.prefix(prefix.position).checksum == prefix.checksum

    def _pull(self, count: int) -> None:
        count, start = max(count, _BULK if self.in_bulk else 1), self._pulls[-1].stop
        self.broken = True
        state, given = self._call(self._read, count)
        items, ends = given, []
        if self._sampler.batched:
            items = list(chain.from_iterable(given))
            ends = list(accumulate(filter(None, map(len, given)), initial=start.position))[1:]
        if items:
            self._pulls += (Pull(start, start.extended(items, len(ends)), items, ends, state),)
        self.exhausted, self.broken = len(given) < count, False

    def _read(self, count: int) -> tuple[Any, list[Any]]:
        sampler = self._sampler
        state = sampler.get_state() if sampler.stateful is sampler.top else None
        if self._iterator is None:
            self._iterator = iter(sampler.top)
        given = islice(self._iterator, count)
        # A batch sampler may fill the same list again for its next batch.
        return state, list(map(_as_batch, given) if sampler.batched else given)


def _as_batch(item: Any) -> list[Any]:
    if not isinstance(item, Iterable):
        raise TypeError(
            f"A batch_sampler must yield lists of indices, but this one gave {item!r}. Pass a "
            "sampler of single indices as sampler=."
        )
    return list(item.tolist() if hasattr(item, "tolist") else item)
