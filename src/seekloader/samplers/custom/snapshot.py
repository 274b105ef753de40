"""What a sampler's attributes and tables held at some moment, to be compared and put back."""

from collections.abc import Collection
from operator import is_not
from typing import Any

import numpy as np
import torch

from seekloader.objects.detached import detached, differs, is_table

Attribute = tuple[int, str]
"""One of the samplers and datasets that were found, by its number, and a name."""

_MISSING: Any = object()
_PLAIN = (bool, int, float, str, type(None))


class Snapshot:
    """Tables are put back in place, since others may hold them too."""

    def __init__(self, chain: list[Any]) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}  # by their copies' ids, with those
        self.top = detached(chain[0], {}, chain, self._originals)
        """A copy of the sampler as it was."""
        self._owners = [pair for pair in self._originals.values() if not is_table(pair[0])]

    def changed(self) -> set[Attribute]:
        return {
            (number, name)
            for number, (kept, live) in enumerate(self._owners)
            for name in {*vars(kept), *vars(live)}
            if self._has_changed(vars(kept).get(name, _MISSING), vars(live).get(name, _MISSING))
        }

    def has_changed_dataset(self) -> bool:
        owners = (self._owners[number][1] for number, _ in self.changed())
        return any(isinstance(owner, torch.utils.data.Dataset) for owner in owners)

    def put_back(self, attributes: Collection[Attribute]) -> None:
        for number, name in attributes:
            kept, live = self._owners[number]
            if name in vars(kept):
                vars(live)[name] = self._restored(vars(kept)[name])
            else:
                vars(live).pop(name, None)

    def take_from(self, older: "Snapshot", attributes: Collection[Attribute]) -> None:
        """Hold these attributes as `older` does."""
        self._originals |= older._originals
        copies = {id(live): kept for kept, live in self._owners}
        for number, name in attributes:
            kept, live = older._owners[number]
            own = vars(copies[id(live)]) if id(live) in copies else {}
            own.pop(name, None)
            own |= {name: vars(kept)[name]} if name in vars(kept) else {}

    def agrees(self, other: "Snapshot", attribute: Attribute) -> bool:
        """Whether the sampler and the copy that `other` was taken of hold the same there now."""
        number, name = attribute
        return _equal(*(vars(one._owners[number][1]).get(name) for one in (self, other)))

    def _has_changed(self, kept: Any, now: Any) -> bool:
        if (pair := self._originals.get(id(kept))) is None:
            return now is not kept and not (type(now) is type(kept) in _PLAIN and now == kept)
        if now is not pair[1] or not is_table(kept):
            return now is not pair[1]
        if isinstance(kept, dict):
            return [*kept] != [*now] or any(map(self._has_changed, kept.values(), now.values()))
        if len(kept) != len(now):
            return True
        if isinstance(kept, list):
            return any(map(is_not, kept, now)) and any(map(self._has_changed, kept, now))
        return differs(now, kept)

    def _restored(self, kept: Any) -> Any:
        table = self._originals.get(id(kept), (kept, kept))[1]
        if table is kept or not is_table(kept):
            return table
        if isinstance(kept, dict):
            table.clear()
            table.update({key: self._restored(value) for key, value in kept.items()})
        elif isinstance(kept, list):
            table[:] = map(self._restored, kept)
        elif len(table) == len(kept) and differs(table, kept):
            table[:] = kept
        return table


def _equal(one: Any, other: Any) -> bool:
    """By value. Other objects than tables and plain values count by their types."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return len(one) == len(other) and _equal([*one.items()], [*other.items()])
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, np.ndarray | torch.Tensor):
        return one.shape == other.shape and not differs(one, other)
    return not isinstance(one, (*_PLAIN, np.generic)) or bool(one == other)
