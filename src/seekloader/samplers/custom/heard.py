"""The program's calls of `set_epoch` before a pass.

They are made at once, as in torch, and the pass does not repeat them: a second call may shuffle a
list a second time. Where the sampler must first be brought elsewhere, they are taken back.
"""

from collections.abc import Callable
from typing import Any

from seekloader.objects.copies import Attribute, Snapshot
from seekloader.objects.generators import same_state
from seekloader.samplers.custom.bookmark import Bookmark
from seekloader.samplers.custom.owned import States
from seekloader.samplers.custom.relay import calls_to
from seekloader.samplers.custom.sampler import CustomSampler
from seekloader.samplers.custom.updates import edited, edits_between


class Heard:
    """What the calls have done to a sampler. `progress` tells how far its last pass had come."""

    def __init__(self, sampler: CustomSampler, progress: object) -> None:
        self._sampler, self._progress = sampler, progress
        self._snapshot: Snapshot | None = None
        self._touched: set[Attribute] = set()
        self._state_before = self._state_after = sampler.get_state()
        self._owned_after: States = {}
        self.undrawn: States = {}
        """The generators that the calls have moved, as they were before."""
        self._has_drawn = False
        self._calls = calls_to(sampler.chain)
        self._bookmark = Bookmark(0, None)

    def make(self, seed: int, epoch: int, before: Bookmark, call: Callable[[], Any]) -> Any:
        """`before` leads to the start of `epoch` without any of the calls."""
        sampler, self._bookmark = self._sampler, before
        self._state_before = self._state_without()
        sampler.owned.find()
        snapshot, owned = Snapshot(sampler.chain), sampler.owned.get(undrawn_too=True)
        caller = sampler.caller(seed, epoch)
        try:
            return caller(call)
        finally:
            touched = snapshot.changed()
            if self._snapshot is not None:
                snapshot.take_from(self._snapshot, self._touched)
            self._snapshot, self._touched = snapshot, self._touched | touched
            sampler.owned.find()
            self._state_after = sampler.get_state()
            self._owned_after = sampler.owned.get(undrawn_too=True)
            self.undrawn = _differing(owned, self._owned_after) | self.undrawn
            self._has_drawn |= caller.has_drawn or sampler.has_natives
            self._calls = calls_to(sampler.chain)

    def is_latest(self, progress: object) -> bool:
        """Whether the sampler has neither been run nor been given an epoch since."""
        return (progress, calls_to(self._sampler.chain)) == (self._progress, self._calls)

    def bookmark(self) -> Bookmark:
        """The epoch's start without the calls, but with what the loop has changed since."""
        owned, bookmark = self._sampler.owned, self._bookmark
        seeded = _differing(owned.get(), self._owned_after)
        seeded = {path: state for path, state in seeded.items() if path not in self.undrawn}
        return bookmark._replace(
            start=edited(bookmark.start, self._edits()),
            owned=owned.only_drawn(self.undrawn) | (bookmark.owned or {}) | seeded,
        )

    def serves(self, bookmark: Bookmark) -> bool:
        """Whether the calls have left the sampler as a pass from `bookmark` would make them."""
        sampler = self._sampler
        return not (
            self._has_drawn  # The pass must go on from the same draws.
            or bookmark.left
            or bookmark.start != self._state_without()
            or bookmark.generators != sampler.get_generators()
            or _differing(bookmark.owned or {}, sampler.owned.get() | self.undrawn)
        )

    def keep(self) -> None:
        """Take back only what has been drawn since from a generator that the calls had set."""
        after = self._owned_after
        self._sampler.owned.set({path: after[path] for path in self.undrawn})

    def take_back(self) -> None:
        sampler, state = self._sampler, self._state_without()
        if self._snapshot is not None:
            sampler.put_back(self._snapshot, self._touched)
        sampler.owned.set(self.undrawn)
        if sampler.get_state() != state:
            sampler.set_state(state)

    def snapshot(self) -> Snapshot:
        """Of the sampler as it would be without the calls."""
        now = Snapshot(self._sampler.chain)
        if self._snapshot is not None:
            now.take_from(self._snapshot, self._touched)
        return now

    def _edits(self) -> Any:
        return edits_between(self._state_after, self._sampler.get_state())

    def _state_without(self) -> Any:
        return edited(self._state_before, self._edits())


def _differing(these: States, those: States) -> States:
    both = these.keys() & those.keys()
    return {path: these[path] for path in both if not same_state(these[path], those[path])}
