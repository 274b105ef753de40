"""The check that ranks make of each other, unasked, on a loader's first pass.

Ranks do not run the same loaders in the same order: one may look at a batch, or evaluate by itself.
So loaders are not matched by counting them. Each rank signs its name under a digest of its facts,
and all is well once every data rank has signed the same one. Until then a rank looks now and again:

- Data rank 0 shows the facts of its loaders that are well under way. A rank that is as far with
  other facts posts the difference, and all who read it tell.
- A rank that ends its pass with neither answer waits for a while, and tells that it is alone.

A look is a fixed number of requests to the store, whatever the number of ranks.
"""

import json
import time
import uuid
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seekloader.core.keys import derive_key
from seekloader.loading.ranks import store
from seekloader.loading.ranks.store import Board, Meeting, meeting_of
from seekloader.loading.sources.source import INDICES, ROWS, Handout, Source

_UNDER_WAY = 8  # steps. One rank may take fewer by itself, for a look at the data.
_INTERVAL = 1.0  # seconds between looks, after the first steps
_MOST_SHOWN, _MOST_KEPT, _LONGEST = 8, 4, 120

_SAME = (
    "Build the loader from the same data, arguments and seed on every rank, and load the same "
    "state on all of them."
)
_OWN_ROWS = (
    "If each rank is meant to hold rows of its own, pass shard=False, or they are split a second "
    "time. If not, give all ranks the same rows in the same order: sort a list of files, and seed "
    "a random split alike."
)
_OWN_ORDER = (
    "If the sampler gives only this rank's part, pass shard=False, or it is split a second time. "
    "If not, give the loader and its sampler the same seed on every rank."
)
_FIXES = {"dataset length": _OWN_ROWS, ROWS: _OWN_ROWS, INDICES: _OWN_ORDER, "order": _OWN_ORDER}


class _Card(NamedTuple):
    """One rank's account of one pass."""

    serial: str
    key: str
    """What ranks with the same facts sign under."""
    facts: dict[str, str | None]
    """None stands for what this rank cannot tell."""
    seed: int


@dataclass
class _Memory:
    """What a process remembers of all its loaders."""

    finished: Counter[int] = field(default_factory=Counter)
    """For each digest, how many passes that all had signed this process has had to their end."""
    finished_by_all: Counter[int] = field(default_factory=Counter)
    judged: set[str] = field(default_factory=set)
    """The serials of rank 0's cards whose differences have been told here."""
    shown: dict[str, _Card] = field(default_factory=dict)


_memories: "weakref.WeakKeyDictionary[Meeting, _Memory]" = weakref.WeakKeyDictionary()


class RankCheck:
    """A loader's check, which goes on from pass to pass until it has an answer."""

    def __init__(self) -> None:
        self._answered = False
        self._keys: list[str] = []  # A slow rank may yet sign that of a pass left early.

    def __reduce__(self) -> tuple[Any, ...]:
        return RankCheck, (), {"_answered": self._answered}

    def begin(self, source: Source) -> "PassCheck | None":
        """None if there is nothing to check in the pass that has just begun."""
        ranks = source.topology
        if self._answered or ranks.world_size == 1 or (meeting := meeting_of(ranks)) is None:
            return None
        facts = source.shared_facts()
        return None if facts is None else PassCheck(self, source, meeting, facts)


class PassCheck:
    """One pass's part in a `RankCheck`."""

    def __init__(
        self, check: RankCheck, source: Source, meeting: Meeting, facts: dict[str, Any]
    ) -> None:
        self._check, self._source, self._meeting, self._facts = check, source, meeting, facts
        self._memory = _memories.setdefault(meeting, _Memory())
        self._ranks = meeting.lobby.ranks
        self._card: _Card | None = None
        self._keys: list[str] = []  # All is well if all have signed any of these.
        self._digest, self._agreed = 0, False
        self._board: Board | None = None  # that the card was signed on
        self._steps, self._looked, self._ended = 0, 0.0, False

    def step(self, step: Handout) -> None:
        """Before each batch is handed over. A first batch may be a peek, and waits for nobody."""
        self._steps += 1
        if self._steps == 1:
            self._facts = self._facts | self._source.first_step_facts(step)
            if not step.ends_pass:
                return
        elif step.ends_pass:  # Frameworks never exhaust an iterator.
            self.finish()
        if not self._check._answered and (
            self._steps <= 2 * _UNDER_WAY or time.monotonic() > self._looked + _INTERVAL
        ):
            self._ask(patience=0)

    def finish(self) -> None:
        """This rank has had its part of the epoch."""
        if self._ended:
            return
        self._ended = True
        if not self._check._answered:
            self._ask(store.PATIENCE)
        if self._board is not None and self._agreed:
            with suppress(RuntimeError):
                self._board.sign(f"{self._digest}.{self._memory.finished[self._digest]} finished")
            self._memory.finished[self._digest] += 1

    def close(self) -> None:
        """Take the card down. One that was found to differ stays, for slower ranks to read."""
        if self._card is not None and self._card.serial not in self._memory.judged:
            with suppress(RuntimeError):
                self._show(False)

    def _ask(self, patience: float) -> None:
        started, pause = time.monotonic(), 5e-4
        try:
            while (message := self._look()) is None and self._ended and not self._agreed:
                if time.monotonic() - started > patience:
                    message = self._alone()
                    break
                time.sleep(pause := min(1.5 * pause, 0.1))
        except RuntimeError:  # The process that served the store has ended.
            self._check._answered = True
            return
        self._looked = time.monotonic()
        if message is not None or self._ended:
            self._check._answered = True
            self.close()
        if message is not None:
            self._source.ledger.notices.tell("ranks disagree", message)

    def _look(self) -> str | None:
        """The difference, if one has been found."""
        met = self._meeting.poll()
        board, card = self._sign()
        self._agreed = any(self._is_full(board, key) for key in self._keys)
        if self._agreed:
            # Until the ranks have met, the names might be those of an earlier start of the job.
            self._check._answered = met
            self.close()
            return None
        if self._steps < _UNDER_WAY and not self._ended:
            return None
        if self._ranks.rank == 0:
            self._show(True)
        # Where processes share data ranks, it is not known whose rank 0 has shown its cards.
        shown = board.read("shown") if met and self._meeting.one_each else None
        for theirs in (_Card(*fields) for fields in json.loads(shown or "[]")):
            if theirs.serial not in self._memory.judged and (
                message := self._compare(board, card, theirs)
            ):
                self._memory.judged.add(theirs.serial)
                return message
        return None

    def _compare(self, board: Board, card: _Card, theirs: _Card) -> str | None:
        verdict = f"verdict/{theirs.serial}"
        if theirs.facts == card.facts or theirs.key in self._keys:
            return board.read(verdict)
        # If either rank has signed for the other's facts too, these are two loaders.
        if board.read(f"{theirs.key}/{self._ranks.rank}") or board.read(f"{card.key}/0"):
            return None
        for name, value in (card.facts | theirs.facts).items():
            mine = card.facts.get(name)
            if None not in (mine, value) and mine != value:
                return board.first(verdict, self._difference(name, card, theirs))
        board.sign(theirs.key)  # They differ only in what one of them cannot tell.
        self._keys.append(theirs.key)
        self._digest = derive_key(json.dumps(theirs.facts))
        return None

    def _sign(self) -> tuple[Board, _Card]:
        board, memory = self._meeting.standing_board(), self._memory
        if self._card is None:
            facts = {name: _short(value) for name, value in self._facts.items()}
            self._digest = derive_key(json.dumps(facts))
            # A loader that is built again needs new names. This rank signs for its own n-th such
            # pass, and asks for those of the first that not all have finished.
            # It may be behind a process with its data rank, which has finished in its name.
            laps, own = memory.finished_by_all, memory.finished[self._digest]
            while (lap := laps[self._digest]) < own and self._is_full(
                board, f"{self._digest}.{lap} finished"
            ):
                laps[self._digest] += 1
            key = f"{self._digest}.{laps[self._digest]}"
            self._card = _Card(uuid.uuid4().hex, key, facts, self._source.binding.seed)
            self._keys = [*self._check._keys, key]
            self._check._keys = self._keys[:_MOST_KEPT]
        if board is not self._board:
            for key in {*self._keys, f"{self._digest}.{memory.finished[self._digest]}"}:
                board.sign(key)
            self._board = board
            memory.shown.pop(self._card.serial, None)
        return board, self._card

    def _is_full(self, board: Board, key: str) -> bool:
        return board.count(key) >= self._ranks.world_size

    def _show(self, on: bool) -> None:
        card, shown = self._card, self._memory.shown
        if card is None or self._board is None or on == (card.serial in shown):
            return
        if shown.pop(card.serial, None) is None:
            shown[card.serial] = card
        self._board.store.set("shown", json.dumps(list(shown.values())[-_MOST_SHOWN:]))

    def _difference(self, name: str, card: _Card, theirs: _Card) -> str:
        rank, values = self._ranks.rank, (theirs.facts[name], card.facts[name])
        if name == INDICES and card.seed != theirs.seed:
            name, values = "seed", (str(theirs.seed), str(card.seed))
        if name in (ROWS, INDICES):
            found = f"rank {rank} does not have those of rank 0"
        else:
            found = f"rank 0 has {values[0]}, and rank {rank} has {values[1]}"
        return (
            f"The ranks disagree on the loader's {name}: {found}. Each takes its part of what "
            f"should be one order, so samples are being lost or repeated. {_FIXES.get(name, _SAME)}"
        )

    def _alone(self) -> str:
        rank, ranks = self._ranks.rank, self._ranks.world_size
        return (
            f"Rank {rank} has read its part of an epoch that is split over {ranks} ranks, but not "
            "all of the others have run a loader with the same data, order and place, so the rest "
            "may go unread. For a loader that only some ranks run, or that holds only this rank's "
            f"rows, pass topology=seekloader.Topology(0, 1), or shard=False. Otherwise: {_SAME}"
        )


def _short(value: Any) -> str | None:
    if value is None or len(text := str(value)) <= _LONGEST:
        return None if value is None else text
    return f"{text[:_LONGEST]}... ({derive_key(text):x})"
