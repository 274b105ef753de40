"""What a training loop changes in a sampler's state, such as the level of a curriculum."""

import json
from typing import Any, NamedTuple

from seekloader.objects.plain import is_tagged

_MOST_BYTES = 2**20


class Update(NamedTuple):
    """The loop made `edits` when the sampler had given `position` samples."""

    position: int
    edits: Any


def edits_between(before: Any, after: Any) -> Any:
    """The entries of a state that differ, at any depth. None if none does."""
    if before == after:
        return None
    if not (_is_mapping(before) and _is_mapping(after)):
        return after
    differing = [key for key in after if key not in before or before[key] != after[key]]
    edits = {key: edits_between(before.get(key), after[key]) or after[key] for key in differing}
    return edits or None


def edited(state: Any, *changes: Any) -> Any:
    """`state` after each of `changes` that is not None."""
    for edits in changes:
        if edits is not None:
            state = _merged(state, edits)
    return state


def _merged(state: Any, edits: Any) -> Any:
    if not (_is_mapping(state) and _is_mapping(edits)):
        return edits
    return state | {key: _merged(state.get(key), value) for key, value in edits.items()}


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict) and not is_tagged(value)


class Updates(NamedTuple):
    """An epoch's updates, oldest first."""

    log: tuple[Update, ...] = ()
    size: int = 0
    folded: bool = False
    """Old ones have been merged to save space, so a replay may no longer be exact."""

    def plus(self, update: Update, held_from: int) -> "Updates":
        """Those from position `held_from` on always stay as they are."""
        log, size = (*self.log, update), self.size + len(json.dumps(update))
        old = [each for each in log if each.position < held_from] if size > _MOST_BYTES else []
        if len(old) < 2:
            return Updates(log, size, self.folded)
        log = (Update(old[-1].position, edited(*(each.edits for each in old))), *log[len(old) :])
        return Updates(log, len(json.dumps(log)), True)
