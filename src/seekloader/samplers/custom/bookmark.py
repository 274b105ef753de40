"""What a state holds of a custom sampler."""

from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, damaged
from seekloader.objects.generators import renamed
from seekloader.objects.plain import from_plain, to_plain
from seekloader.samplers.custom.numbering import Told, decode_told
from seekloader.samplers.custom.owned import States
from seekloader.samplers.custom.passes import Pass, Passes, decode_passes, encode_passes, latest_in
from seekloader.samplers.custom.prefix import Prefix
from seekloader.samplers.custom.updates import Update, Updates

_PREFIXES, _OWNED = ("through", "base"), ("owned", "owned_at_base", "owned_before")


class Bookmark(NamedTuple):
    """How to bring a sampler to the cursor. The fields are the keys in a state."""

    epoch: int
    """The epoch of `through`. At position 0, that is the one before the cursor's."""
    generators: Any
    """Those of torch's own samplers, at the start of the cursor's epoch."""
    start: Any = None
    """The sampler's own state, likewise."""
    through: Prefix | None = None
    """What a resumed sampler must give again."""
    base: Prefix | None = None
    own: Any = None
    """The sampler's own state after `base`, which spares the replay."""
    length: int | None = None
    latest: Any = None
    """The sampler's own state as the loop saw it, if `own` is behind that."""
    left: bool = False
    """`start` is from a pass that was left early, which loading it would take up again."""
    updates: Updates = Updates()
    owned: States | None = None
    """The sampler's other generators, at the start of the cursor's epoch."""
    owned_at_base: States | None = None
    owned_before: States | None = None
    """At position 0, those at the start of `epoch`."""
    told: Told = Told()
    """For the cursor's epoch."""
    passes: Passes = ()
    """Those before the cursor's. The history of steps stands in for any before the first."""
    reached: tuple[int, int] | None = None
    """The items read and the position handed over by the furthest earlier pass of this epoch."""

    @property
    def last_pass(self) -> Pass | None:
        """At position 0, the pass that gave `through`."""
        return latest_in(self.passes[-1:], self.epoch)

    def is_inside(self, epoch: int) -> bool:
        return self.through is not None and self.epoch == epoch

    def renamed(self, found: dict[str, Any]) -> "Bookmark":
        """With its generators under the names by which they have been `found`."""
        owned: dict[str, Any] = {
            name: {renamed(path, found): state for path, state in getattr(self, name).items()}
            for name in _OWNED
        }
        return self._replace(**owned)

    def encode(self) -> dict[str, Any]:
        saved = {name: value for name, value in self._asdict().items() if value is not None}
        prefixes = {name: saved[name] for name in _PREFIXES if name in saved}
        saved |= {name: prefix[:3] for name, prefix in prefixes.items()}
        added = {name: to_plain(saved.pop(name, None)) for name in _OWNED}
        added["contents"] = {
            name: each.contents for name, each in prefixes.items() if each.contents
        }
        added["left"], (added["updates"], _, added["folded"]) = (
            saved.pop("left"),
            saved.pop("updates"),
        )
        added["told"], added["passes"] = (
            saved.pop("told").encode(),
            encode_passes(saved.pop("passes")),
        )
        return saved | {name: value for name, value in added.items() if value}


def decode_bookmark(saved: Any, samplers: int) -> Bookmark:
    """`samplers` is the length of the chain."""
    try:
        through, base = (_prefix(saved, name) for name in _PREFIXES)
        log = tuple(Update(*update) for update in saved.get("updates", ()))
        _check_counts(saved["epoch"], *(update.position for update in log))
        owned = {name: dict(from_plain(saved.get(name, {}))) for name in _OWNED}
        plain = {name: saved.get(name) for name in ("start", "own", "length", "latest")}
        updates = Updates(log, len(str(log)), bool(saved.get("folded")))
        bookmark = Bookmark(saved["epoch"], list(saved["generators"]), through=through, base=base)
        bookmark = bookmark._replace(
            reached=_pair(saved.get("reached")),
            told=decode_told(saved.get("told", {}), samplers),
            passes=decode_passes(saved.get("passes", ()), samplers),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged("its record of the sampler cannot be read") from error
    return bookmark._replace(**plain, **owned, updates=updates, left=bool(saved.get("left")))  # type: ignore[arg-type]


def _prefix(saved: Any, name: str) -> Prefix | None:
    if name not in saved:
        return None
    position, batches, checksum = saved[name]
    contents = saved.get("contents", {}).get(name, None if position else 0)
    _check_counts(position, batches, checksum, contents or 0)
    return Prefix(position, batches, checksum, contents)


def _pair(saved: Any) -> tuple[int, int] | None:
    if saved is None:
        return None
    items, position = saved
    _check_counts(items, position)
    return items, position


def _check_counts(*numbers: Any) -> None:
    if not all(type(number) is int and 0 <= number <= MAX_COUNT for number in numbers):
        raise TypeError
