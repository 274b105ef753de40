"""A mixture of sources in exact ratios, whose weights may change as the run goes on.

Epochs are stretches of one endless sequence, so a source's pass runs on from one into the next.
A "turn" is a place in that sequence. An epoch that is left early is a shorter stretch.
"""

import math
from base64 import b85decode, b85encode
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT
from seekloader.orders.interleave import Interleaving
from seekloader.orders.keys import Indices, derive_key
from seekloader.orders.order import MAX_FOUND, MAX_SHUFFLES, NativeOrder, ResultCache, grouped
from seekloader.orders.shuffle_chain import NO_GROWTH, MixtureGrowth, ShuffleChain, read_growth
from seekloader.validate import expect, read_int, read_ints, reading

MAX_CHANGES = 32
_KEPT_OPENINGS = 64
_FEW_SOURCES = 64  # The changes of up to this many are saved as plain numbers.
_FEW_ROWS, _WINDOWS = 2048, 32  # More excluded rows are found a part of the epoch at a time.

Shares = tuple[float, ...]
Openings = tuple[tuple[int, int], ...]
"""Rising epochs, each with its first turn."""


class Change(NamedTuple):
    """From `turn` on, the sources are mixed in `shares`."""

    turn: int
    step: int
    """The run's step when the change was made, or one before the step of a state that lags it."""
    shares: Shares
    counts: tuple[int, ...]
    """Samples that each source had given by then."""
    owed: tuple[float, ...]
    """How far each source was behind its due by then."""


class MixtureOrder(NativeOrder):
    """`sizes` are the rows of sources that lie end to end. None with a share may be empty."""

    kind = "mixture"
    describes_rows = "concat_dataset"

    def __init__(
        self,
        sizes: Sequence[int],
        length: int,
        built: Shares,
        changes: Sequence[Change] = (),
        growth: MixtureGrowth = NO_GROWTH,
        openings: Openings = (),
    ) -> None:
        super().__init__(sum(sizes), length)
        self.sizes = tuple(sizes)
        self.built = built
        """The shares that the sampler was built with."""
        self.changes = tuple(changes) or (_opening(built, 0),)
        """The first is at turn 0. After it, only the latest are kept."""
        self.growth = growth
        self.openings = openings
        """Those of the epochs that follow one that was left, or that was run more than once."""
        self.starts = [0, *accumulate(sizes)]
        self._interleavings: ResultCache[Interleaving] = ResultCache()

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        indices = np.empty_like(positions)
        for source, own, before in self.sources_of(seed, self.turn_at(epoch, 0) + positions):
            indices[own] = self.starts[source] + self._chains[source].rows(seed, before)
        return indices

    @cached_property
    def _chains(self) -> list[ShuffleChain]:
        return self.growth.chains(self.sizes)

    @property
    def repeats(self) -> bool:
        return True

    def length_of(self, epoch: int) -> int:
        return next((length for end, length in self.growth.lengths if epoch < end), self.length)

    def steady_from(self, epoch: int) -> bool:
        return all(end <= epoch for end, _ in self.growth.lengths)

    def places_to_try(self, seed: int, epoch: int, rows: Indices) -> int:
        parts = self._by_source(seed, epoch, rows)
        return sum(self._chains[n].count_shuffles(span) * len(own) for n, own, span in parts)

    def _by_source(self, seed: int, epoch: int, rows: Indices) -> list[tuple[int, Indices, range]]:
        """Each source that has some of `rows`, those, and which of its samples the epoch has."""
        first, end = self.turn_at(epoch, 0), self.turn_at(epoch, self.length_of(epoch))
        spans = list(map(range, self.counts_at(seed, first), self.counts_at(seed, end)))
        parts = np.split(rows, np.searchsorted(rows, self.starts[1:-1]))
        return [(n, part - self.starts[n], spans[n]) for n, part in enumerate(parts) if part.size]

    def _visits(self, seed: int, epoch: int, rows: Indices) -> dict[int, Indices] | None:
        """By source: how many samples it has given each time that it gives one of `rows`."""
        parts = self._by_source(seed, epoch, rows)
        counts = [(self._chains[n].count_shuffles(span), len(own)) for n, own, span in parts]
        if max(counts)[0] > MAX_SHUFFLES or sum(map(math.prod, counts)) > MAX_FOUND:
            return None
        return {n: self._chains[n].counts_of(seed, own, span) for n, own, span in parts}

    def windows_of(self, seed: int, epoch: int, rows: Indices) -> tuple[Indices, Indices] | None:
        visits = self._visits(seed, epoch, rows) if len(rows) > _FEW_ROWS else None
        if visits is None:
            return None
        starts = np.arange(_WINDOWS) * (self.length_of(epoch) // _WINDOWS)
        given = np.array([self.counts_at(seed, self.turn_at(epoch, at)) for at in starts.tolist()])
        windows = [np.searchsorted(given[:, n], visits[n], side="right") - 1 for n in visits]
        found = [self.starts[n] + self._chains[n].rows(seed, visits[n]) for n in visits]
        return starts[np.concatenate(windows)], np.concatenate(found)

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices | None:
        if (visits := self._visits(seed, epoch, rows)) is None:
            return super().positions_of(seed, epoch, rows)
        sources = np.repeat(list(visits), list(map(len, visits.values())))
        before = np.concatenate(list(visits.values()))
        given = [np.array(change.counts)[sources] for change in self.changes]
        turns = np.empty_like(before)
        for number, members in grouped(np.sum([counts <= before for counts in given], 0) - 1):
            turn, interleaving = self.changes[number].turn, self._interleave(number)
            since, key = (before - given[number])[members], derive_key(seed, "mix", turn)
            turns[members] = turn + interleaving.turns_of(sources[members], since, key)
        turns -= self.turn_at(epoch, 0)
        return turns

    def grown(
        self, seed: int, epoch: int, position: int, sizes: Sequence[int], length: int
    ) -> "MixtureOrder":
        """The mixture with longer sources from that place on. Those that are new are paused."""
        counts = self.counts_at(seed, self.next_turn(epoch, position))
        # An epoch that has only open rows left keeps its length, or its last step would change.
        first = epoch + (position == self.length_of(epoch))
        growth = self.growth.grown(self.sizes, sizes, counts).lengthened(self.length, length, first)
        more = len(sizes) - len(self.sizes)
        none, no_share = (0,) * more, (0.0,) * more
        changes = [
            Change(turn, step, shares + no_share, given + none, owed + no_share)
            for turn, step, shares, given, owed in self.changes
        ]
        return MixtureOrder(sizes, length, self.built + no_share, changes, growth, self.openings)

    def sources_of(self, seed: int, turns: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """For each source: which of `turns` are its own, and how many it had before each."""
        starts = [change.turn for change in self.changes]
        for number, members in grouped(np.searchsorted(starts, turns, side="right") - 1):
            change = self.changes[number]
            interleaving = self._interleavings.get(self._interleave, number)
            key = derive_key(seed, "mix", change.turn)
            for source, own, before in interleaving.turns(turns[members] - change.turn, key):
                yield source, members[own], before + change.counts[source]

    def turn_at(self, epoch: int, position: int) -> int:
        if epoch * self.length > MAX_COUNT - self.length:
            raise ValueError(f"A mixture ends after {MAX_COUNT} samples, before epoch {epoch}.")
        turn = self.growth.turns_before(epoch, self.length) + position
        if not (known := bisect_right(self.openings, (epoch + 1,))):
            return turn
        first, opening = self.openings[known - 1]
        return opening + turn - self.growth.turns_before(first, self.length)

    def next_turn(self, epoch: int, position: int) -> int:
        """Open rows may hold the cursor at the end of an epoch, though that was left early."""
        at_end = position == self.length_of(epoch)
        return self.turn_at(epoch + 1, 0) if at_end else self.turn_at(epoch, position)

    def left(self, epoch: int, position: int, needed_from: int = 0) -> "MixtureOrder":
        """The mixture whose next epoch goes on from the furthest place that a pass has left.

        The openings of epochs before `needed_from` may be let go.
        """
        turn, known = self.turn_at(epoch, position), dict(self.openings).get(epoch + 1, -1)
        if turn <= known:
            return self
        is_same = turn == self.turn_at(epoch + 1, 0)
        kept = (one for one in self.openings if one[0] <= epoch or is_same)
        openings = sorted([*kept, (epoch + 1, turn)])
        old = min(bisect_right(openings, (needed_from + 1,)) - 1, len(openings) - _KEPT_OPENINGS)
        return self._with_openings(tuple(openings[max(old, 0) :]))

    def until(self, epoch: int) -> "MixtureOrder":
        """The mixture as if no pass over `epoch`, or a later one, had been left yet."""
        openings = tuple(one for one in self.openings if one[0] <= epoch)
        return self if openings == self.openings else self._with_openings(openings)

    def _with_openings(self, openings: Openings) -> "MixtureOrder":
        order = MixtureOrder(
            self.sizes, self.length, self.built, self.changes, self.growth, openings
        )
        order._interleavings = self._interleavings
        return order

    def shares_at(self, turn: int) -> Shares:
        return self.changes[self._change_at(turn)].shares

    def counts_at(self, seed: int, turn: int) -> tuple[int, ...]:
        """Samples that each source has given before `turn`."""
        number = self._change_at(turn)
        change, interleaving = (
            self.changes[number],
            self._interleavings.get(self._interleave, number),
        )
        since = interleaving.counts(turn - change.turn, derive_key(seed, "mix", change.turn))
        return tuple(a + b for a, b in zip(change.counts, since, strict=True))

    def changed(
        self, seed: int, turn: int, step: int, shares: Shares
    ) -> tuple["MixtureOrder", list[range]]:
        """The mixture with `shares` from `turn` on, and the turns at which it may differ."""
        kept = [change for change in self.changes if change.turn < turn]
        if same_shares(shares, self.shares_at(turn)):  # Setting them again changes nothing.
            kept = [change for change in self.changes if change.turn <= turn]
        elif not kept:
            kept = [_opening(shares, step)]
        elif not same_shares(shares, kept[-1].shares):
            kept.append(self._follow(kept[-1], seed, turn, step, shares))
        if tuple(kept) == self.changes:
            return self, []
        differing = [range(turn, MAX_COUNT)]
        if len(kept) > 1 + MAX_CHANGES:
            # The first change stands in for those that are let go. Padding comes from an epoch's
            # start, so every turn must still have a sample.
            differing.append(range(kept.pop(1).turn, kept[1].turn))
        return self.but(changes=kept), differing

    def has_forgotten(self, seed: int, turn: int) -> bool:
        """Whether the weights from `turn` on are among the changes that have been let go."""
        if len(self.changes) <= MAX_CHANGES or turn >= (oldest := self.changes[1]).turn:
            return False
        first = self.but(changes=self.changes[:1])
        return (
            first._follow(first.changes[0], seed, oldest.turn, oldest.step, oldest.shares) != oldest
        )

    def drops(self, wish: Shares, built: Shares, turn: int) -> bool:
        """Whether a mixture with the weights `built` loses `wish` by resuming this one at `turn`.

        It does not if the saved run began with the same call, as a script that is run again does.
        """
        kept = [built]
        if len(built) == len(self.built) and same_shares(built, self.built):
            kept = [change.shares for change in self.changes[self._change_at(turn) :]]
            if not same_shares(wish, built):
                kept.append(self.changes[0].shares)
        return not any(same_shares(wish, shares) for shares in kept)

    def but(self, built: Shares = (), changes: Sequence[Change] = ()) -> "MixtureOrder":
        """The same mixture, but for what is given."""
        built, changes = built or self.built, changes or self.changes
        return MixtureOrder(self.sizes, self.length, built, changes, self.growth, self.openings)

    def params(self) -> dict[str, Any]:
        return {"sizes": list(self.sizes), "num_samples": self.length}

    def extra(self) -> Any:
        untouched = self.changes == (_opening(self.built, 0),)
        rare: dict[str, Any] = {} if self.growth == NO_GROWTH else {"past": self.growth}
        rare |= {"openings": self.openings} if self.openings else {}
        if untouched or len(self.sizes) <= _FEW_SOURCES:
            return {"built": self.built, "changes": [] if untouched else self.changes, **rare}
        return {"built": _as_text(self.built), "changes": self._short_changes, **rare}

    @cached_property
    def _short_changes(self) -> list[list[Any]]:
        """The changes with their floats as text, and None for what follows from the one before."""
        rows, last = [], _opening(self.built, 0)
        for change in self.changes:
            turn, step, shares, counts, owed = change
            shares_text = None if shares == last.shares else _as_text(shares)
            owed_text = None if owed == _owed_at(last, turn, counts) else _as_text(owed)
            rows.append([turn, step, shares_text, counts, owed_text])
            last = change
        return rows

    @reading("its record of the mixture's weights and place")
    def restored(self, extra: Any, epoch: int, position: int) -> "MixtureOrder":
        """The saved run's mixture. Its `built` may differ from this one's."""
        known = extra.keys() <= {"past", "openings", "built", "changes"}
        expect(known and len(extra["changes"]) <= 1 + MAX_CHANGES, "its mixture holds too much")
        built = self._read_shares(extra["built"])
        _, *changes = accumulate(extra["changes"], self._read_change, initial=_opening(built, 0))
        turns = [change.turn for change in changes]
        expect(turns == sorted(set(turns)) and not any(turns[:1]), "its weights are out of order")
        self.turn_at(epoch, position)
        growth = read_growth(extra.get("past", NO_GROWTH), self.sizes, self.length)
        openings = tuple(
            (read_int("an epoch", first, 1), read_int("its first turn", turn))
            for first, turn in extra.get("openings", ())
        )
        expect(openings == tuple(sorted(dict(openings).items())), "its epochs are out of order")
        return MixtureOrder(self.sizes, self.length, built, changes, growth, openings)

    def _change_at(self, turn: int) -> int:
        return sum(change.turn <= turn for change in self.changes) - 1

    def _interleave(self, number: int) -> Interleaving:
        return Interleaving(self.changes[number].shares, self._to_pay(number))

    def _to_pay(self, number: int) -> list[float]:
        # Debts of up to one sample are left standing, so that the new shares hold from the change
        # on. Greater ones are paid, or frequent changes would add up their rounding errors.
        _, _, shares, _, owed = self.changes[number]
        paused = math.fsum(debt for debt, share in zip(owed, shares, strict=True) if not share)
        # A paused source's debt waits for its return, and meanwhile the others bear it together.
        debts = [
            d + paused * share if share else 0.0 for d, share in zip(owed, shares, strict=True)
        ]
        paid = 1 - 1 / max(1.0, *map(abs, debts))
        return [debt * paid for debt in debts]

    def _follow(self, last: Change, seed: int, turn: int, step: int, shares: Shares) -> Change:
        counts = self.counts_at(seed, turn)
        return Change(turn, step, shares, counts, _owed_at(last, turn, counts))

    def _read_change(self, last: Change, row: Any) -> Change:
        turn, step, shares, counts, owed = row
        turn = read_int("the turn of a change of weights", turn)
        counts = tuple(read_ints("the sources' counts", counts, length=len(self.sizes)))
        expect(sum(counts) == turn, "the sources' counts do not add up")
        shares = last.shares if shares is None else self._read_shares(shares)
        owed = _owed_at(last, turn, counts) if owed is None else owed
        owed = self._read_floats(owed, -(2.0**20), 2.0**20)
        return Change(turn, read_int("its step", step, -1), shares, counts, owed)

    def _read_shares(self, values: Any) -> Shares:
        shares = self._read_floats(values, 0.0, 1.0)
        empty = any(share and not size for share, size in zip(shares, self.sizes, strict=True))
        expect(not empty and math.isclose(math.fsum(shares), 1), "its weights are no mixture's")
        return shares

    def _read_floats(self, values: Any, low: float, high: float) -> tuple[float, ...]:
        if isinstance(values, str):
            values = np.frombuffer(b85decode(values), "<f8").tolist()
        fit = all(type(value) in (int, float) and low <= value <= high for value in values)
        expect(fit and len(values) == len(self.sizes), "its weights do not fit this mixture")
        return tuple(map(float, values))


def as_shares(weights: Sequence[float]) -> Shares:
    """Scale weights, not all zero, to a sum of 1."""
    _, exponent = math.frexp(max(weights))
    scaled = [math.ldexp(weight, -exponent) for weight in weights]  # The sum must not overflow.
    total = math.fsum(scaled)
    return tuple(weight / total for weight in scaled)


def same_shares(these: Shares, those: Shares) -> bool:
    """Whether they are equal but for rounding, as those of 1 : 2 and 0.1 : 0.2 are."""
    return all(math.isclose(a, b, rel_tol=1e-14) for a, b in zip(these, those, strict=True))


def _opening(shares: Shares, step: int) -> Change:
    return Change(0, step, shares, (0,) * len(shares), (0.0,) * len(shares))


def _owed_at(last: Change, turn: int, counts: tuple[int, ...]) -> tuple[float, ...]:
    """The sources' debts at `turn`, if they have given `counts` and `last` held until then."""
    columns = zip(last.owed, last.shares, counts, last.counts, strict=True)
    return tuple(d + (turn - last.turn) * share - (now - then) for d, share, now, then in columns)


def _as_text(values: tuple[float, ...]) -> str:
    return b85encode(np.array(values, "<f8").tobytes()).decode()
