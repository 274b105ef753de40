"""The one way in which ranks compare a split pass: all go on, or all raise.

At its first batch, a rank signs under a digest of its facts, and waits for nobody. A few steps
later the pass is known not to be a look at the data, and takes the next slot. The first facts put
in a slot stand. A rank with others marks that digest as failed and raises; a rank with the same
waits until all have signed, or one has failed. Ranks that train in step have signed long before,
so they never wait. A rank makes a fixed number of requests, whatever the number of ranks.
"""

import json
import uuid
import weakref
from collections import Counter, deque
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from seekloader.orders.keys import derive_key
from seekloader.ranks.binding import Binding
from seekloader.ranks.store import SharedKeys, have_met, shared_keys
from seekloader.ranks.topology import Topology

ROWS, INDICES = "rows", "sampler's indices"
"""The names of two facts whose values are fingerprints."""

PATIENCE = 10.0
"""Seconds to wait in two cases. Where the script itself has given each rank its part, it may mean
just one to run, and the data is the same whether or not the others come. Where processes share a
data rank, other facts in the slot may be those of another stage of a pipeline, and are an error
only if this process's own find no partners."""

# They are added to a digest's count of signatures, so that one request tells all.
_LEFT, _FAILED = 2**24, 2**44
_OLD_START, _DIFFERS = -1, -2
_LONGEST = 120

_SAME = (
    "Build the loader from the same data, arguments and seed on every rank, load the same state "
    "on all of them, and have all run the same passes. For a loader that only some ranks run, pass "
    "shard=False; to look at more than one batch on one rank, use loader.preview()."
)
_OWN_ROWS = (
    "If each rank is meant to hold rows of its own, pass shard=False, or they are split a second "
    "time. If not, give all ranks the same rows in the same order: sort a list of files, and seed "
    "a random split alike. If the rows are the same after all, give the dataset a string "
    "`fingerprint` that names them, or pass checks=False."
)
_OWN_ORDER = (
    "If the sampler gives only this rank's part, pass shard=False, or it is split a second time. "
    "If not, give the loader and its sampler the same seed on every rank."
)
_FIXES = {"dataset length": _OWN_ROWS, ROWS: _OWN_ROWS, INDICES: _OWN_ORDER, "order": _OWN_ORDER}
_WAITING = (
    "for the other ranks to begin the same pass of a loader that is split over them. Every rank "
    "must run the same split loaders in the same order, and change their batch size at the same "
    "step. For a loader that only some ranks run, pass shard=False; to look at the data on one "
    "rank, use loader.preview()."
)


class _Card(NamedTuple):
    """One rank's account of one pass."""

    digest: int
    lap: int
    """How many earlier passes had the same facts."""
    rank: int
    seed: int
    facts: dict[str, str]

    @property
    def key(self) -> str:
        return f"{self.digest:x}.{self.lap}"


class _Memory:
    """What a process knows of all its passes with one set of ranks."""

    def __init__(self) -> None:
        self.slot = 0
        self.laps = Counter[int]()
        self.left: set[str] = set()
        """The keys under which some rank has gone on without the others."""
        self.signed: deque[str] = deque(maxlen=256)


_memories: "weakref.WeakKeyDictionary[SharedKeys, _Memory]" = weakref.WeakKeyDictionary()


class Handshake:
    """One pass's. Unless all ranks are `required`, it goes on if the others do not come."""

    def __init__(self, ranks: Topology, facts: dict[str, Any], seed: int, required: bool) -> None:
        shown = {name: _short(value) for name, value in facts.items()}
        self.digest = derive_key(json.dumps(shown))
        self._card = _Card(self.digest, 0, ranks.rank, seed, shown)
        self._ranks, self._required = ranks, required
        self._keys: SharedKeys | None = None
        self._failure: str | None = None
        self.is_over = self.went_alone = False
        self._ahead: str | None = None  # the key of a loader's latest card, while it runs alone

    @property
    def has_agreed(self) -> bool:
        return self.is_over and self._failure is None

    def sign(self) -> None:
        """It waits for nobody."""
        with suppress(RuntimeError):  # The process that served the store has ended.
            self._sign()

    def follow(self, before: "Handshake") -> None:
        """The loader has counted on by itself, perhaps from passes that no other rank has begun.

        One that begins them from now on would be training beside this pass, in another order.
        """
        indices = before._card.facts.get(INDICES)
        self._ahead = before._ahead or (uuid.uuid4().hex if before.went_alone else None)
        if self._keys is None or self._ahead is None:
            return
        with suppress(RuntimeError):
            self._keys.store.set(self._ahead, json.dumps(self._card))
            if before.went_alone and not (indices and indices == self._card.facts.get(INDICES)):
                self._keys.store.set(f"{before._card.key}/next", self._ahead)

    def go_on(self) -> None:
        """The pass has gone past its first batch, so its facts may turn up in any slot."""
        if self._keys is not None and self._card.key not in _memories[self._keys].signed:
            _memories[self._keys].signed.append(self._card.key)

    def withdraw(self) -> None:
        """The pass was a look at the data, and no rank is to count on it."""
        keys, self._keys = self._keys, None
        if keys is not None and not self.is_over:
            with suppress(RuntimeError, ValueError):
                keys.attend(self._card.key, False)
                _memories[keys].signed.remove(self._card.key)

    def confirm(self) -> None:
        """Raise if any rank has other facts, now and whenever it is called again."""
        if not self.is_over:
            with suppress(RuntimeError):  # The process that served the store has ended.
                self._failure = self._compare()
            self.is_over = True
        if self._failure is not None:
            raise RuntimeError(self._failure)

    def _sign(self) -> None:
        if (keys := shared_keys(self._ranks)) is None or keys is self._keys:
            return
        memory = _memories.setdefault(keys, _Memory())
        self._card = self._card._replace(lap=memory.laps[self.digest])
        if self._card.key in memory.left:  # This rank is no longer ahead of that pass.
            keys.store.delete_key(f"{self._card.key}/next")
        keys.attend(self._card.key)
        self._keys = keys

    def _compare(self) -> str | None:
        self._sign()
        self.go_on()
        if (keys := self._keys) is None:
            return None
        memory, card = _memories[keys], self._card
        lead, size = self._take_slot(keys, memory), self._ranks.world_size
        one_each = dist.get_world_size(self._ranks.group) == size

        def answer(waited: float) -> int | None:
            if waited > 1 and shared_keys(self._ranks) is not keys:
                return _OLD_START
            if lead.key != card.key and (one_each or waited > PATIENCE):
                return _DIFFERS
            if (count := keys.count(card.key)) >= size:
                return count
            gives_up = waited > PATIENCE and not self._required
            return keys.add(card.key, _LEFT) if gives_up else None

        if (count := keys.wait(answer, _WAITING)) == _OLD_START:
            return self._compare()
        if _LEFT <= count < _FAILED and (ahead := keys.read(f"{card.key}/next")):
            lead, count = _Card(*json.loads(keys.store.get(ahead))), _DIFFERS
        if count == _DIFFERS:
            memory.laps[lead.digest] = lead.lap + 1
            memory.signed.append(lead.key)  # Its slot may be one that this rank has yet to pass.
            failure = keys.first(f"{lead.key}/failure", _difference(lead, card))
            keys.add(lead.key, _FAILED)
            self.withdraw()
            return failure
        if _LEFT <= count < _FAILED:  # Not all ranks need hear of it, so it is no lap.
            memory.left.add(card.key)
            self.went_alone = count % _LEFT < size
            return None
        memory.laps[card.digest] += 1
        self._ahead = None
        if count >= _FAILED:
            return keys.read(f"{card.key}/failure")
        if one_each:
            have_met(self._ranks)
            keys.store.delete_key(f"{card.key}/{card.rank}")
        return None

    def _take_slot(self, keys: SharedKeys, memory: _Memory) -> _Card:
        """The card that stands in the next slot that concerns this pass."""
        while True:
            lead = _Card(*json.loads(keys.first(f"slot {memory.slot}", json.dumps(self._card))))
            memory.slot += 1
            if lead.key == self._card.key:
                return lead
            # Another loader of this rank's, or one that a rank has run by itself.
            known = lead.key in memory.signed or lead.digest == self.digest
            if not known and keys.count(lead.key) % _FAILED < _LEFT:
                return lead


class Agreement:
    """A loader's or a sampler's handshakes and hold on the job's seed, from one pass to the next.

    A pass calls `begin` and `sign`. Then it turns out to be real, and calls `go_on` and `confirm`,
    or to be a look at the data, and calls `end_look`.
    """

    def __init__(self) -> None:
        self._handshake: Handshake | None = None  # the latest
        self._seed_was_shared = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Agreement, ()

    @property
    def is_signed(self) -> bool:
        return self._handshake is not None

    def begin(self, binding: Binding) -> None:
        """A pass is about to begin, which may be the first use of the seed."""
        self._seed_was_shared = binding.drawn.is_shared
        binding.begin_pass()

    def sign(
        self,
        binding: Binding,
        facts: dict[str, Any] | None,
        *,
        required: bool,
        announced: bool,
        may_rejoin: bool = False,
    ) -> None:
        """With no `facts`, this pass is compared with nothing.

        Args:
            required: Whether every rank has to run the pass.
            announced: Whether `set_epoch` has named its epoch.
            may_rejoin: Whether the other ranks may still be running the pass before.
        """
        before, self._handshake = self._handshake, None
        if facts is None:
            return
        self._handshake = Handshake(binding.data_ranks, facts, binding.seed, required)
        if may_rejoin and before and before.has_agreed and before.digest == self._handshake.digest:
            self._handshake = before
            return
        self._handshake.sign()
        if before is not None and not announced:
            self._handshake.follow(before)

    def go_on(self, binding: Binding) -> None:
        """The pass has gone past its first batch."""
        if self._handshake is not None:
            self._handshake.go_on()
        binding.drawn.keep()

    def confirm(self, binding: Binding) -> None:
        """Raise if the ranks differ."""
        try:
            if self._handshake is not None:
                self._handshake.confirm()
        except RuntimeError:
            binding.drawn.release()  # The ranks may have taken different slots.
            raise

    def withdraw(self) -> None:
        """No rank is to count on the latest pass."""
        if self._handshake is not None:
            self._handshake.withdraw()

    def end_look(self, binding: Binding) -> None:
        """The pass has been dropped as a look, which must change nothing for any rank."""
        self.withdraw()
        if not self._seed_was_shared:
            binding.drawn.release(looked=True)


def _difference(lead: _Card, card: _Card) -> str:
    one, other = sorted((lead, card), key=lambda each: each.rank)
    name = next(n for n in one.facts | other.facts if one.facts.get(n) != other.facts.get(n))
    values: tuple[Any, Any] = one.facts.get(name), other.facts.get(name)
    if name == INDICES and one.seed != other.seed:
        name, values = "seed", (one.seed, other.seed)
    if name in (ROWS, INDICES):
        found = f"rank {other.rank} does not have those of rank {one.rank}"
    else:
        found = f"rank {one.rank} has {values[0]}, and rank {other.rank} has {values[1]}"
    return (
        f"The ranks disagree on the loader's {name}: {found}. Each takes its part of what should "
        f"be one order, so samples would be lost or repeated. {_FIXES.get(name, _SAME)}"
    )


def _short(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({derive_key(text):x})"
