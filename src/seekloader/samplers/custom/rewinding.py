"""Undoing what passes have done to a sampler that has no state, such as a shuffle in place.

What the loop has changed meanwhile must stay. So a copy makes the same passes, and shows which
changes are the sampler's own.
"""

from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from seekloader.objects.copies import Snapshot
from seekloader.samplers.custom.owned import States
from seekloader.samplers.custom.passes import Pass, Passes, each_of
from seekloader.samplers.custom.rehearsal import run_passes
from seekloader.samplers.custom.sampler import CustomSampler


class Start(NamedTuple):
    """A sampler as a pass found it."""

    epoch: int | None
    """None before the passes that lead to a restored place."""
    snapshot: Snapshot
    owned: States
    passes: Passes
    """Those that it had made."""

    def rewind(self, sampler: CustomSampler, seed: int, done: Passes) -> None:
        """Undo the later ones of `done`, except in attributes that the loop has changed too."""
        since = [*islice(each_of(done), sum(one.repeats for one in self.passes), None)]
        changed = self.snapshot.changed()
        if changed and (trial := self._trial(sampler, seed, since)):
            own = changed & trial.changed()
            sampler.put_back(
                self.snapshot, [one for one in own if self.snapshot.agrees(trial, one)]
            )

    def rewind_all(self, sampler: CustomSampler, seed: int, latest: Pass | None) -> None:
        """Put back every attribute that a pass such as `latest` changes."""
        changed = self.snapshot.changed()
        if changed and (trial := self._trial(sampler, seed, [latest or Pass(0, 1)])):
            sampler.put_back(self.snapshot, changed & trial.changed())

    def _trial(self, sampler: CustomSampler, seed: int, passes: list[Pass]) -> Snapshot | None:
        with suppress(Exception):  # It has no copy.
            twin = sampler.copy(self.snapshot.top)
            twin.owned.set(self.owned)
            trial = Snapshot(twin.chain)
            with suppress(Exception):  # The sampler's own pass has raised there too.
                run_passes(twin, seed, passes)
            return trial
        return None
