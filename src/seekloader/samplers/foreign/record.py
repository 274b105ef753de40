"""What a state holds of a foreign sampler."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from seekloader.core.errors import MAX_COUNT
from seekloader.core.state import damaged


class Prefix(NamedTuple):
    """The first `position` samples of an epoch, known by their checksum."""

    position: int = 0
    batches: int = 0
    checksum: int = 0

    def extended(self, items: Sequence[Any], batches: int) -> "Prefix":
        text = "".join([f"{item if type(item) is int else _text(item)}," for item in items])
        checksum = zlib.crc32(text.encode(errors="backslashreplace"), self.checksum)
        return Prefix(self.position + len(items), self.batches + batches, checksum)


class Record(NamedTuple):
    """How to bring a sampler to the cursor. The fields are the keys in a state."""

    epoch: int
    """The epoch of `through`. At position 0, that is the one before the cursor's."""
    generators: Any
    """As of the start of the cursor's epoch."""
    start: Any = None
    """The sampler's own state, likewise."""
    through: Prefix | None = None
    """What a resumed sampler must give again."""
    base: Prefix | None = None
    own: Any = None
    """The sampler's own state after `base`, which spares the replay."""
    length: int | None = None

    def is_inside(self, epoch: int) -> bool:
        return self.through is not None and self.epoch == epoch

    def encode(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def decode_record(saved: Any) -> Record:
    try:
        through, base = (Prefix(*saved[n]) if n in saved else None for n in ("through", "base"))
        numbers = (saved["epoch"], *(through or ()), *(base or ()))
        if not all(type(number) is int and 0 <= number <= MAX_COUNT for number in numbers):
            raise TypeError
        generators = list(saved["generators"])
    except (KeyError, TypeError) as error:
        raise damaged("its record of the sampler cannot be read") from error
    start, own, length = (saved.get(name) for name in ("start", "own", "length"))
    return Record(saved["epoch"], generators, start, through, base, own, length)


def _text(item: Any) -> str:
    """A form of an index that is the same in every process."""
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, list | tuple):
        return f"[{','.join(map(_text, item))}]"
    if isinstance(item, dict):
        return _text(list(item.items()))
    if isinstance(item, int | float | str | bytes | slice | range):
        return repr(item)
    return type(item).__name__
