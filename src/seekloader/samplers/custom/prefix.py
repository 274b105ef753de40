"""Checksums of what a sampler has given, which are the same in every process."""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence, Set
from itertools import islice
from typing import Any, NamedTuple

from seekloader.objects.walk import attributes_of

_PLAIN = int | float | str | bytes | slice | range
_DEEPEST, _LONGEST = 3, 1024


class Prefix(NamedTuple):
    """The first `position` samples of an epoch, known by their checksums."""

    position: int = 0
    batches: int = 0
    checksum: int = 0
    """Of the indices. One that is an object counts by its type's name."""
    contents: int | None = 0
    """Of what those objects hold. None after a state that lacks it."""

    def extended(self, items: Sequence[Any], batches: int) -> "Prefix":
        objects: list[Any] = []
        text = "".join(
            [f"{item if type(item) is int else _text(item, objects)}," for item in items]
        )
        contents = self.contents
        if objects and contents is not None:
            contents = _crc(
                "".join([f"{_contents(item, _DEEPEST)}," for item in objects]), contents
            )
        position = self.position + len(items)
        return Prefix(position, self.batches + batches, _crc(text, self.checksum), contents)

    @property
    def fingerprint(self) -> int:
        return self.checksum << 32 | (self.contents or 0)

    def matches(self, other: "Prefix") -> bool:
        contents = {self.contents, other.contents} - {None}
        return (self.position, self.checksum) == (other.position, other.checksum) and (
            len(contents) < 2
        )


def _crc(text: str, before: int) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"), before)


def _text(item: Any, objects: list[Any]) -> str:
    """An index as text. Objects in it are added to `objects`."""
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, dict):
        item = list(item.items())
    if isinstance(item, list | tuple):
        return f"[{','.join([_text(part, objects) for part in item])}]"
    if isinstance(item, _PLAIN):
        return repr(item)
    objects.append(item)
    return type(item).__name__


def _contents(item: Any, depth: int) -> str:
    """What an object holds, near its surface: an index may lead to the whole dataset."""
    if isinstance(item, _PLAIN):
        return repr(item)
    if not depth or callable(item):
        return type(item).__name__
    if hasattr(item, "tolist"):
        return _text(item, []) if math.prod(getattr(item, "shape", ())) <= _LONGEST else "array"
    if isinstance(item, Mapping):
        return _contents(list(islice(item.items(), _LONGEST)), depth)
    if isinstance(item, Set):
        return str(sorted(_contents(part, depth - 1) for part in item))
    if isinstance(item, Collection):
        return str([_contents(part, depth - 1) for part in islice(item, _LONGEST)])
    # Private attributes are often caches, which the dataset fills as it reads.
    fields = dict(attributes_of(item))
    names = sorted(name for name in fields if not name.startswith("_"))
    if not names and " at 0x" not in (text := repr(item)):
        return text
    return str([(name, _contents(fields[name], depth - 1)) for name in names or sorted(fields)])
