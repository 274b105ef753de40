"""What a state holds of a custom sampler: a `ResumePoint`, and the values that it is made of."""

import json
import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import Any, NamedTuple

from seekloader.objects.generators import renamed
from seekloader.objects.plain import from_plain, is_tagged, to_plain
from seekloader.objects.walk import attributes_of
from seekloader.samplers.custom.epochs import EpochSetup
from seekloader.samplers.custom.sampler import States
from seekloader.validate import read_int, read_ints, reading

_PLAIN = int | float | str | bytes | slice | range
_DEEPEST, _LONGEST = 3, 1024  # of an index that is an object
_MOST_BYTES = 2**20  # of an epoch's updates
_OWNED = ("owned", "owned_at_base", "owned_before")


class Prefix(NamedTuple):
    """The first `position` samples of an epoch, known by checksums that any process can repeat."""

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


class Update(NamedTuple):
    """The loop made `edits` to the sampler's own state, when that had given `position` samples."""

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


class UpdateLog(NamedTuple):
    """An epoch's updates, oldest first."""

    log: tuple[Update, ...] = ()
    size: int = 0
    folded: bool = False
    """Old ones have been merged to save space, so a replay may no longer be exact."""

    def plus(self, update: Update, held_from: int) -> "UpdateLog":
        """Those from position `held_from` on always stay as they are."""
        log, size = (*self.log, update), self.size + len(json.dumps(update))
        old = [each for each in log if each.position < held_from] if size > _MOST_BYTES else []
        if len(old) < 2:
            return UpdateLog(log, size, self.folded)
        log = (Update(old[-1].position, edited(*(each.edits for each in old))), *log[len(old) :])
        return UpdateLog(log, len(json.dumps(log)), True)


class PastPass(NamedTuple):
    """A pass that the sampler has made. It stands for `repeats` alike, in successive epochs."""

    epoch: int
    items: int | None = None
    """How many times the sampler yielded, if it was left before its end."""
    setup: EpochSetup = EpochSetup()
    repeats: int = 1


Passes = tuple[PastPass, ...]


def with_pass(passes: Passes, new: PastPass) -> Passes:
    for last in passes[-1:]:
        is_alike = last.items == new.items and last.setup.encode() == new.setup.encode()
        if is_alike and last.epoch + last.repeats == new.epoch:
            return (*passes[:-1], last._replace(repeats=last.repeats + 1))
    return (*passes, new)


def each_of(passes: Passes) -> Iterator[PastPass]:
    for epoch, items, setup, repeats in passes:
        yield from (PastPass(epoch + more, items, setup) for more in range(repeats))


def latest_in(passes: Passes, epoch: int) -> PastPass | None:
    found = (one for one in reversed(passes) if 0 <= epoch - one.epoch < one.repeats)
    return next((one._replace(epoch=epoch, repeats=1) for one in found), None)


class PassEnd(NamedTuple):
    """How far a pass came. Of two, the greater came further."""

    position: int
    """What it handed over."""
    items: int
    """How many times the sampler yielded. `MAX_COUNT` if it ran out."""


class ResumePoint(NamedTuple):
    """How to bring a sampler to the cursor."""

    epoch: int
    """The epoch of `given`. At position 0, that is the one before the cursor's."""
    generators: Any
    """Those of torch's own samplers, at the start of the cursor's epoch."""
    start_state: Any = None
    """The sampler's own state, likewise."""
    given: Prefix | None = None
    """What a resumed sampler must give again."""
    base: Prefix | None = None
    base_state: Any = None
    """The sampler's own state after `base`, which spares the replay."""
    length: int | None = None
    latest_state: Any = None
    """The sampler's own state as the loop saw it, if `base_state` is behind that."""
    left_early: bool = False
    """`start_state` is from a pass that was left early, which loading it would take up again."""
    updates: UpdateLog = UpdateLog()
    owned: States | None = None
    """The sampler's other generators, at the start of the cursor's epoch."""
    owned_at_base: States | None = None
    owned_before: States | None = None
    """At position 0, those at the start of `epoch`."""
    setup: EpochSetup = EpochSetup()
    """For the cursor's epoch."""
    passes: Passes = ()
    """Those before the cursor's. The history of steps stands in for any before the first."""
    furthest: PassEnd | None = None
    """Among the earlier passes over the cursor's epoch."""

    @property
    def last_pass(self) -> PastPass | None:
        """At position 0, the pass that gave `given`."""
        return latest_in(self.passes[-1:], self.epoch)

    def is_inside(self, epoch: int) -> bool:
        return self.given is not None and self.epoch == epoch

    def renamed(self, found: dict[str, Any]) -> "ResumePoint":
        """With its generators under the paths by which they have been `found`."""
        owned: dict[str, Any] = {
            name: {renamed(path, found): state for path, state in getattr(self, name).items()}
            for name in _OWNED
        }
        return self._replace(**owned)

    def encode(self) -> dict[str, Any]:
        prefixes = {key: it for key, it in (("through", self.given), ("base", self.base)) if it}
        unless_none = {
            "epoch": self.epoch,
            "generators": self.generators,
            "start": self.start_state,
            **{key: (it.position, it.batches, it.checksum) for key, it in prefixes.items()},
            "own": self.base_state,
            "length": self.length,
            "latest": self.latest_state,
            "reached": self.furthest and (self.furthest.items, self.furthest.position),
        }
        unless_empty = {
            **{name: to_plain(getattr(self, name)) for name in _OWNED},
            "contents": {key: it.contents for key, it in prefixes.items() if it.contents},
            "left": self.left_early,
            "updates": self.updates.log,
            "folded": self.updates.folded,
            "told": self.setup.encode(),
            "passes": [[it.epoch, it.items, it.setup.encode(), it.repeats] for it in self.passes],
        }
        saved = {key: value for key, value in unless_none.items() if value is not None}
        return saved | {key: value for key, value in unless_empty.items() if value}

    @classmethod
    def decode(cls, saved: Any, samplers: int) -> "ResumePoint":
        """For a chain of so many `samplers`."""
        with reading("its record of the sampler"):
            updates = saved.get("updates", ())
            log = tuple(Update(read_int("an update's position", at), it) for at, it in updates)
            reached = saved.get("reached")
            end = [] if reached is None else read_ints("the end of a pass", reached, length=2)
            return cls(
                epoch=read_int("the sampler's epoch", saved["epoch"]),
                generators=list(saved["generators"]),
                start_state=saved.get("start"),
                given=_read_prefix(saved, "through"),
                base=_read_prefix(saved, "base"),
                base_state=saved.get("own"),
                length=saved.get("length"),
                latest_state=saved.get("latest"),
                left_early=bool(saved.get("left")),
                updates=UpdateLog(log, len(str(log)), bool(saved.get("folded"))),
                setup=EpochSetup.decode(saved.get("told", {}), samplers),
                passes=tuple(_read_pass(one, samplers) for one in saved.get("passes", ())),
                furthest=PassEnd(*reversed(end)) if end else None,
                **{name: dict(from_plain(saved.get(name, {}))) for name in _OWNED},
            )


def _read_prefix(saved: Any, key: str) -> Prefix | None:
    if key not in saved:
        return None
    position, batches, checksum = read_ints("the sampler's checksum", saved[key], length=3)
    contents = saved.get("contents", {}).get(key, None if position else 0)
    read_int("the sampler's checksum", contents or 0)
    return Prefix(position, batches, checksum, contents)


def _read_pass(saved: Any, samplers: int) -> PastPass:
    epoch, items, setup, repeats = saved
    return PastPass(
        read_int("the epoch of a pass", epoch),
        None if items is None else read_int("the length of a pass", items),
        EpochSetup.decode(setup, samplers),
        read_int("a number of passes", repeats, 1),
    )
