"""Noticing what the training loop changes in a custom sampler between two pulls."""

from typing import Any, NamedTuple

from seekloader.samplers.custom.sampler import CustomSampler
from seekloader.samplers.custom.updates import Update, Updates, edits_between


class _Sighting(NamedTuple):
    """The sampler as our own call left it. Whatever differs later is the loop's doing."""

    state: Any
    settings: Any
    """None where nobody will ask, as they cost time."""


class Steering:
    """One for each run."""

    def __init__(self, sampler: CustomSampler) -> None:
        self._sampler = sampler
        self.updates = Updates()
        self.is_watched = False
        """Whether steps are waiting that were read ahead, so that a change would come late."""
        self.came_late = False
        self._seen: _Sighting | None = None  # None also while a pull is under way
        self._unsteady: Any = None

    @property
    def state(self) -> Any:
        """The sampler's own state after the latest pull, or None in mid-pull."""
        seen = self._seen
        return None if seen is None else seen.state

    def before_pull(self, state: Any, position: int, held_from: int) -> bool:
        """Log what has been changed in `state`, and say whether a change is known to be late."""
        if (seen := self._seen) is None:
            return False
        if (edits := edits_between(seen.state, state)) is not None:
            self.updates = self.updates.plus(Update(position, edits), held_from)
        late = self.is_watched and (edits is not None or self._settings_differ(seen))
        self._seen = None
        return late

    def after_pull(self, may_be_a_peek: bool) -> None:
        settings = self._sampler.settings() if self.is_watched or may_be_a_peek else None
        self._seen = _Sighting(self._sampler.get_state(), settings)

    def calibrate(self) -> None:
        """A state may hold the global generators, which are others outside the epoch's scope."""
        self._unsteady = edits_between(self.state, self._sampler.get_state())

    def fresh_edits(self) -> Any:
        """What has been changed in the state since the latest pull. Any thread may ask."""
        seen = self._seen
        if seen is None or seen.state is None:
            return None
        try:
            state = self._sampler.get_state()
        except Exception:
            if seen is self._seen:
                raise
        if seen is not self._seen:  # Another pull has begun, and has logged them.
            return None
        edits = edits_between(seen.state, state)
        if isinstance(edits, dict) and isinstance(self._unsteady, dict):
            return {key: edits[key] for key in edits if key not in self._unsteady} or None
        return None if self._unsteady is not None else edits

    def has_changed(self) -> bool:
        """Whether the loop has changed the sampler since the latest pull."""
        seen = self._seen
        return seen is not None and (self._settings_differ(seen) or self.fresh_edits() is not None)

    def _settings_differ(self, seen: _Sighting) -> bool:
        return seen.settings is not None and seen.settings != self._sampler.settings()
