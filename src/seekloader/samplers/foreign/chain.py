"""Looking into other people's samplers: what they wrap, and what they are told."""

import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch.utils.data import Dataset, Sampler

from seekloader import hooks
from seekloader.rng import PrivateStreams, Seeder
from seekloader.samplers.native import NativeSampler
from seekloader.samplers.scope import loader_is_calling
from seekloader.samplers.stored_epoch import Assignments, stored_epoch
from seekloader.samplers.tracker import Tracker

_WRAPPED_NAMES = ("sampler", "_sampler", "batch_sampler", "base_sampler")
_RANK_NAMES = (
    *("rank", "global_rank", "dp_rank", "data_parallel_rank", "process_index", "shard_id"),
    *("world_size", "num_replicas", "dp_size", "data_parallel_size", "num_processes", "num_shards"),
)
_RELAYING = ContextVar("seekloader_relaying", default=False)


def chain_of(sampler: Any) -> list[Any]:
    """The sampler and every sampler that it wraps, outermost first."""
    found = [sampler]
    for outer in found:  # grows as it goes
        if isinstance(outer, NativeSampler):
            continue
        for name, value in getattr(outer, "__dict__", {}).items():
            held = value.values() if isinstance(value, dict) else value
            several = isinstance(value, list | tuple | dict) and isinstance(
                next(iter(held), None), Sampler
            )
            for inner in held if several else [value]:
                if _is_sampler(name, inner) and all(inner is not known for known in found):
                    found.append(inner)
    return found


def _is_sampler(name: str, value: Any) -> bool:
    if isinstance(value, Dataset) or not isinstance(value, Iterable):
        return False
    return isinstance(value, Sampler) or name in _WRAPPED_NAMES or hasattr(value, "set_epoch")


def rank_attribute(sampler: Any) -> str | None:
    """The name of an attribute that suggests the sampler splits the data itself."""
    names = (prefix + name for name in _RANK_NAMES for prefix in ("", "_"))
    return next((name for name in names if isinstance(getattr(sampler, name, None), int)), None)


def tell_epoch(chain: list[Any], epoch: int) -> None:
    """Call every `set_epoch`, outermost last, since a wrapper may pass on another number."""
    for sampler in reversed(chain):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


def first_epoch(chain: list[Any]) -> int:
    """Where a new loader starts: `set_epoch` may have been called before it was built."""
    for sampler in chain:
        relay = getattr(sampler, "set_epoch", None)
        # What an earlier loader told a sampler counts only if it shows in a public `epoch`.
        unnamed = isinstance(relay, _Relay) and not relay.stands and not hasattr(sampler, "epoch")
        if relay is not None and not unnamed and (epoch := stored_epoch(sampler)) is not None:
            return epoch
    return 0


def sampler_streams(seed: int, epoch: int) -> PrivateStreams:
    """The global generators as a sampler's code finds them in an epoch, alike on all ranks."""
    return PrivateStreams(Seeder(seed, epoch, "sampler"))


def listen(chain: list[Any], listener: Tracker) -> None:
    """Pass the user's calls of `sampler.set_epoch` on to `listener`.

    The loader sets the epoch before each pass. Unless it heard those calls, it would silently
    undo them.
    """
    for sampler in chain:
        if callable(getattr(sampler, "set_epoch", None)) and hasattr(sampler, "__dict__"):
            if not isinstance(sampler.set_epoch, _Relay):
                sampler.__dict__["set_epoch"] = _Relay(sampler, sampler.__dict__.get("set_epoch"))
                sampler.__dict__["__reduce_ex__"] = partial(_reduce_without_relay, sampler)
            sampler.set_epoch.listeners.add(listener)


def assignments_of(chain: list[Any]) -> Assignments:
    """Those to the outermost sampler that has a `set_epoch`. A copy of a sampler gets none."""
    relay = next(filter(callable, (getattr(each, "set_epoch", None) for each in chain)), None)
    return relay.assignments if isinstance(relay, _Relay) else Assignments(None)


def _reduce_without_relay(sampler: Any, protocol: int) -> Any:
    """`copy` and `pickle` ask this. A shallow copy would else set the original's epoch."""
    kind: Any = type(sampler)
    parts = kind.__reduce_ex__(sampler, protocol)
    if len(parts) < 3 or not isinstance(parts[2], dict):
        return parts
    stop_relaying(state := dict(parts[2]))
    return (*parts[:2], state, *parts[3:])


def stop_relaying(attributes: dict[str, Any]) -> None:
    """Take what `listen` has added out of the attributes of a sampler's copy."""
    attributes.pop("__reduce_ex__", None)
    if isinstance(attributes.get("set_epoch"), _Relay) and (own := attributes.pop("set_epoch").own):
        attributes["set_epoch"] = own


class _Relay:
    """Stands in for one sampler object's `set_epoch`."""

    def __init__(self, sampler: Any, own: Any) -> None:
        self._sampler, self.own = sampler, own
        self.assignments = Assignments(sampler)
        self._named: int | None = None
        self.stands = True
        """Whether the sampler is at the epoch that the program last named."""
        self.listeners: weakref.WeakSet[Tracker] = weakref.WeakSet()

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        if not loader_is_calling():
            self._named = epoch
            self.assignments.take()  # The call comes later, so it counts.
        elif self._named is None:
            self._named = stored_epoch(self._sampler) or 0
        self.stands = epoch == self._named
        # The loader's own calls name no new epoch. Nor does a wrapper's, whatever it passes on.
        if loader_is_calling() or _RELAYING.get():
            return self._call(epoch, *args, **kwargs)
        if hooks.notify("epoch_set", self._sampler, epoch):
            return None
        if not (listeners := list(self.listeners)):
            return self._call(epoch, *args, **kwargs)
        for listener in listeners:
            listener.set_epoch(epoch)
        token = _RELAYING.set(True)
        try:
            with sampler_streams(min(each.binding.seed for each in listeners), int(epoch)):
                return self._call(epoch, *args, **kwargs)
        finally:
            _RELAYING.reset(token)

    def _call(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        method = self.own or partial(type(self._sampler).set_epoch, self._sampler)
        return self.assignments.apart(partial(method, epoch, *args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Relay, (self._sampler, self.own)
