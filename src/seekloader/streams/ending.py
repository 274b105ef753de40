"""How ranks with streams of their own agree on an epoch's last step.

Each step has one counter in the store, to which every rank adds whether it has a batch for that
step. A rank whose own answer settles the matter goes on at once, and the last to need a counter
deletes it. So a step costs a rank a few requests, however many ranks there are.

The n-th pass of a name has the n-th *round* of counters. A pass takes its round at its second
batch: until then it may be a look on one rank, and its votes can be withdrawn. Only padding needs
every rank to run the loader. Under the other rules, a round that some rank never came to is given
up, and all pass over it. A rank that stops waiting goes by its own stream and leaves word of that,
so a late rank that would have decided otherwise raises.
"""

import math
import time
import weakref
from collections import Counter
from contextlib import suppress
from typing import Literal

import torch.distributed as dist

from seekloader.ranks.store import SharedKeys, shared_keys
from seekloader.ranks.topology import Topology

EndRule = Literal["equal", "longest", "shortest"]
"""The ranks' streams must be equally long, or the epoch ends with this one of them."""

GRACE, PATIENCE = 2.0, 10.0
"""Seconds to wait for ranks that may never come, and for those that can be expected."""

# One request adds to, and reads, three counts: in a step's counter, and in a round's "members".
_YES, _NO, _WAITING = _JOINED, _LEFT, _GIVEN_UP = 1, 2**20, 2**40
_ROLL_CALL = 256  # steps, after which a rank that never has to wait looks whether the others came
_WHAT = (
    "to hear whether the other ranks' streams go on. Every rank must run this loader, from the "
    'same step. For a loader that only some ranks run, pass tail="exact".'
)
_WAYS_TO_END = (
    'Pass tail="pad" to fill the shorter streams with repeats, tail="exact" to let each rank end '
    "by itself, or drop_last=True to end with the shortest. A checkpoint of this run resumes with "
    "either tail."
)


class _Apart(Exception):
    """Not all ranks are in this pass, so each goes by its own stream."""


class _Refusal(Exception):
    """The ranks cannot end together. The store's own errors are RuntimeErrors too."""


class _Rounds:
    """What a process knows of its passes with one set of ranks, by their names."""

    def __init__(self) -> None:
        self.rounds = Counter[str]()
        self.latest = weakref.WeakValueDictionary[str, EndAgreement]()
        self.unheard: dict[str, SharedKeys] = {}


_rounds_by_ranks: "weakref.WeakKeyDictionary[SharedKeys, _Rounds]" = weakref.WeakKeyDictionary()


class EndAgreement:
    """One pass's agreement, from step `base` of its epoch on.

    If the loader's last pass `was_alone`, a mere check does not wait for the other ranks.
    """

    def __init__(
        self, ranks: Topology, name: str, base: int, rule: EndRule, was_alone: bool
    ) -> None:
        self.rule, self.is_alone = rule, was_alone
        self._ranks, self._size, self._base = ranks, ranks.world_size, base
        self._name = f"ending/{name}/{rule}/{base}"
        self._shares_rank = dist.get_world_size(ranks.group) > ranks.world_size
        self._keys: SharedKeys
        self._memory: _Rounds
        self._first: dict[int, bool] = {}  # whether this rank has each of the first two steps
        self._cast: dict[int, int] = {}  # what it has added to the counters that still matter
        self._answers: dict[int, bool] = {}
        self._heights: dict[str, str] = {}
        self._step, self._deadline = base, math.inf
        self._refusal: str | None = None
        self._size_voted = self._revotes = 0
        self._has_round = self._has_met = self._is_over = self._has_promised = False

    def agree(
        self, step: int, size: int, has: bool, more: bool, can_step: bool
    ) -> tuple[bool, bool]:
        """Whether the ranks take `step`, and whether it is their last.

        This rank `has` a batch of its own for it, at this batch `size`, and `more` after that. It
        `can_step` if it has one, or something to pad with.
        """
        try:
            before, self._size_voted = self._size_voted, size
            if self.rule == "shortest" and before not in (0, size) and not self._is_over:
                # The step was agreed on at another size. That vote stands for a step of its own.
                is_off = self._agree(step + self._revotes, True, has, True)[1]
                self._revotes += 1
                if is_off:
                    return False, True
            if not self._is_over:
                return self._agree(step + self._revotes, has, more, can_step)
        except _Apart:
            self.leave()
        except _Refusal as refusal:
            self._refusal = str(refusal)
            self.leave()
        except RuntimeError:  # The process that served the store has ended.
            if self.rule == "longest" or (self.rule == "shortest" and self._has_met):
                raise
            self._is_over = True
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        return has, not more

    def leave(self) -> None:
        """The pass is over for this rank, and nobody is to wait for it."""
        is_over, self._is_over = self._is_over, True
        if not self._has_round:
            self.withdraw()
        elif not is_over and self.rule != "longest":
            with suppress(RuntimeError):
                self._give_notice()

    def withdraw(self) -> None:
        """Take back the votes of a pass that has not got past its first batch."""
        if not self._has_round:
            with suppress(RuntimeError):
                self._take_back()

    def _agree(self, step: int, has: bool, more: bool, can_step: bool) -> tuple[bool, bool]:
        if self._has_promised and not can_step:  # An error has ended the stream since.
            raise _Apart
        self._step, self._first = step, self._first or {step: has, step + 1: more}
        if not self._has_round:
            self._find_round(take=step > self._base or not can_step, is_empty=not can_step)
        elif (step - self._base) % _ROLL_CALL == 0 and self.rule != "longest":
            is_deserted = self._is_deserted()
            if not self._has_met or (is_deserted and self.rule == "equal"):
                raise _Apart
        for done in [each for each in self._cast if each < step]:
            self._release(done)
            del self._cast[done]
            self._answers.pop(done, None)
        if not self._takes_place(step, has, is_due=True):
            return False, True
        if not can_step:
            whose = f"The stream of rank {self._ranks.rank}"
            raise _Refusal(_no_batch(whose) if self.rule == "longest" else _uneven(whose, step))
        self._has_promised = more
        return True, not self._takes_place(step + 1, more, is_due=False)

    def _takes_place(self, step: int, has: bool, is_due: bool) -> bool:
        """A question that is not due yet may be left open, and then counts as yes."""
        if step not in self._cast:
            self._vote(step, has)
        if step not in self._answers:
            self._wait(step)
        if step not in self._answers and (is_due or self.rule == "equal"):
            self._keys.store.set("unheard", str(step))
            self._memory.unheard[self._name] = self._keys
            self._answers[step] = self.rule != "equal"
            self._add(step, 0)
            if self.rule == "equal" and not self._answers[step]:
                raise _Apart
        if self._answers.get(step) is False:
            self._finish(step)
            return False
        return True

    # The round.

    def _find_round(self, take: bool, is_empty: bool = False) -> None:
        if (root := shared_keys(self._ranks)) is None:
            raise _Apart
        memory = self._memory = _rounds_by_ranks.setdefault(root, _Rounds())
        if (earlier := memory.latest.get(self._name)) is not self:
            # The other ranks may have taken this process's last pass of the name for this one.
            if earlier is not None:
                earlier.withdraw()
            self._forget_unheard()
        memory.latest[self._name] = self
        while True:
            keys = root.under(f"{self._name}/{memory.rounds[self._name]}")
            if is_empty and self.rule == "longest":
                keys.first("empty", f"The stream of rank {self._ranks.rank}")
            joins = take and (not self._shares_rank or keys.add(f"in {self._ranks.rank}", 1) == 1)
            is_given_up = keys.add("members", _JOINED * joins) >= _GIVEN_UP
            memory.rounds[self._name] += take or is_given_up
            if not is_given_up:
                break
        if self._cast and keys.name != self._keys.name:
            self._take_back()
        self._keys, self._has_round, self._deadline = keys, take, math.inf
        for step in [step for step in self._first if step not in self._cast]:
            self._vote(step, self._first[step])
        if self._step > self._base and self._cast[self._step] >= _WAITING:
            self._answers.pop(self._step, None)  # It may have come from a look at another loader.

    def _take_back(self) -> None:
        cast, self._cast, self._answers, self._heights = self._cast, {}, {}, {}
        for step, amount in cast.items():
            self._keys.add(str(step), -amount)
        if self._shares_rank and any(amount % _WAITING for amount in cast.values()):
            self._keys.store.delete_key(f"voted {self._ranks.rank}")
        if cast:
            self._forget_unheard()

    def _forget_unheard(self) -> None:
        if (keys := self._memory.unheard.pop(self._name, None)) is not None:
            keys.store.delete_key("unheard")

    def _is_deserted(self) -> bool:
        """Whether a rank has left this round. It also learns whether all have taken it."""
        joined, left, _ = _counts(self._keys.count("members"))
        if joined >= self._size and not self._has_met:
            self._has_met, self._deadline = True, math.inf
            has_rows = self.rule == "longest" and self._first[self._base]
            if has_rows and (whose := self._keys.read("empty")) is not None:
                raise _Refusal(_no_batch(whose))
        return left > 0

    def _give_notice(self) -> None:
        keys = self._keys
        self.is_alone = _counts(keys.add("members", _LEFT))[0] < self._size
        if self.is_alone:
            keys.add("members", _GIVEN_UP)
            for step in range(max(self._base, self._step - _ROLL_CALL), self._step + 2):
                keys.store.delete_key(str(step))
        elif self.rule == "shortest" and False not in self._answers.values():
            keys.first(f"gate {max(self._cast) + 1}", "left")

    def _finish(self, end: int) -> None:
        """The ranks do not take step `end`."""

        def all_know(waited: float) -> bool | None:
            yes, no, waiting = _counts(self._keys.count(str(end)))
            return (yes + no >= self._size and not waiting) or waited > GRACE or None

        with suppress(RuntimeError):
            if not self._has_round:
                self._find_round(take=True)
            if self.rule != "equal" and int(self._keys.read("unheard") or -1) >= end:
                raise _Refusal(
                    f"The ranks' streams end after {end} batches, but one rank has come so late "
                    "that another has gone past that step, so they cannot end together. Call "
                    "torch.distributed.barrier() before the loop."
                )
            for step in self._cast:
                self._release(step)
            if not self._has_met and self.rule != "longest":  # A later rank needs this round.
                self._keys.wait(
                    lambda _: self._is_deserted() or self._has_met or self._is_tired() or None,
                    _WHAT,
                )
            if dist.get_rank() == 0 and (self._has_met or self.rule == "longest"):
                self._keys.wait(all_know, _WHAT)  # This process may be serving the store.
        self.leave()

    # One step's counter.

    def _vote(self, step: int, has: bool) -> None:
        settles = has != (self.rule == "shortest")
        speaks = not self._shares_rank or self._lift(f"voted {self._ranks.rank}", step)
        self._cast[step] = (_YES if has else _NO) * speaks + _WAITING * (not settles)
        self._add(step, self._cast[step])
        if settles:
            self._answers[step] = has

    def _release(self, step: int) -> None:
        """This process no longer needs the step's counter."""
        if self._cast[step] >= _WAITING:
            self._cast[step] -= _WAITING
            self._add(step, -_WAITING)

    def _add(self, step: int, amount: int) -> None:
        """Add to a step's counter, and note the answer if there is one."""
        keys, is_later = self._keys, step > self._base + 1
        total = keys.add(str(step), amount)
        answer, (yes, no, _) = self._verdict(total), _counts(total)
        is_full = is_later and yes + no >= self._size
        # A process may lag so far behind another of its rank that the counter has been deleted.
        if self._shares_rank and not amount % _WAITING and self._has_passed(step):
            answer = is_full = True
        elif self.rule == "equal":
            if no and amount == _YES and keys.read("unheard") == str(step):
                raise _Refusal(_uneven("Another rank's stream", step))
        elif is_later and total - amount >= _WAITING and answer != self._verdict(total - amount):
            keys.store.set(f"gate {step}", "open")
        if answer is not None:
            self._answers[step] = answer
        self._has_met |= is_full and self.rule == "shortest"
        if answer and is_full and total < _WAITING:
            if self._shares_rank:
                self._lift("passed", step)
            keys.store.delete_key(str(step))
            if self.rule != "equal":
                keys.store.delete_key(f"gate {step}")

    def _verdict(self, total: int) -> bool | None:
        yes, no, _ = _counts(max(total, 0))
        if self.rule == "shortest":
            return False if no else yes >= self._size or None
        return True if yes else (False if no >= self._size else None)

    def _wait(self, step: int) -> None:
        """Until there is an answer, or this rank stops waiting. In a steady pass, it blocks."""

        def may_block() -> bool:
            return self._has_met and self.rule != "equal" and step > self._base + 1

        def ask(waited: float) -> bool | None:
            is_deserted = self._has_round and self._is_deserted()
            self._add(step, 0)  # Only now, as a rank votes before it leaves.
            if is_deserted and step not in self._answers:
                raise _Apart
            return step in self._answers or may_block() or self._is_tired() or None

        if not may_block():
            self._keys.wait(ask, _WHAT)
        if step not in self._answers and may_block():
            if self._keys.wait_for(f"gate {step}", _WHAT) == "left":
                raise _Apart
            self._release(step)

    def _is_tired(self) -> bool:
        """Whether to stop waiting. A pass has one allowance for each stage, not for each step."""
        if self._deadline == math.inf:
            self._deadline = time.monotonic() + self._allowance()
        return time.monotonic() >= self._deadline

    def _allowance(self) -> float:
        if not self._has_round:
            return GRACE
        if self.rule != "equal":
            return math.inf if self._has_met or self.rule == "longest" else PATIENCE
        if self._has_met or sum(_counts(self._keys.count(str(self._base)))[:2]) >= self._size:
            return PATIENCE
        return 0 if self.is_alone else GRACE

    def _has_passed(self, step: int) -> bool:
        return int(self._keys.first("passed", "-1 nobody").split()[0]) >= step

    def _lift(self, key: str, number: int) -> bool:
        """Make a key at least `number`, and say whether it was this process that did."""
        mine, seen = f"{number} {dist.get_rank()}", self._heights.get(key, "")
        while not seen or int(seen.split()[0]) < number:
            seen = self._heights[key] = self._keys.store.compare_set(key, seen, mine).decode()
            if seen == mine:
                return True
        return False


class EndAgreements:
    """One loader's agreements. After an error, that of its pass holds for the next pass too."""

    def __init__(self) -> None:
        self.is_interrupted = False
        self._current: EndAgreement | None = None
        self._epoch, self._was_alone = 0, False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_current": None}

    def join(
        self, ranks: Topology, name: str, epoch: int, base: int, rule: EndRule
    ) -> EndAgreement | None:
        """That for `epoch`, which begins at step `base` if it is new. None if ranks cannot talk."""
        if self._epoch != epoch:
            self.leave()
        if self._current is None and shared_keys(ranks) is not None:
            self._current, self._epoch = (
                EndAgreement(ranks, name, base, rule, self._was_alone),
                epoch,
            )
        return self._current

    def leave(self) -> None:
        current, self._current = self._current, None
        if current is not None:
            current.leave()
            self._was_alone = current.is_alone

    def end_pass(self) -> None:
        if not self.is_interrupted:
            self.leave()
        elif self._current is not None:
            self._current.withdraw()


def _counts(total: int) -> tuple[int, int, int]:
    return total % _NO, total % _WAITING // _NO, total // _WAITING


def _uneven(whose: str, batches: int) -> str:
    return (
        f"{whose} has run out after {batches} batches, and not all ranks' streams have, so ranks "
        f"that train in step would wait for each other for good. {_WAYS_TO_END}"
    )


def _no_batch(whose: str) -> str:
    return (
        f"{whose} has no batch at all, while another rank's has, so it has nothing to pad with. "
        'Give every rank some data, or pass tail="exact" to let ranks take different numbers of '
        "steps."
    )
