"""What the adapters of trainers share: side passes, the ranks' states, and checkpoint records."""

from collections.abc import Iterator
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

import torch.distributed as dist
from torch.utils.data import IterableDataset

from seekloader.errors import START_OVER, StateError
from seekloader.loader import control
from seekloader.loader.control import Loader
from seekloader.samplers.native import NativeSampler
from seekloader.state.format import is_state
from seekloader.state.joining import merge

RecordT = TypeVar("RecordT")


class SidePasses:
    """The passes that hooks make over a train loader. In torch, looking never moves a loader."""

    def __init__(self) -> None:
        self._before: dict[Loader, dict[str, Any]] = {}  # of the streams that a hook has read

    def open(
        self, loader: Loader, epoch: int, hook: control.PassHook | None = None
    ) -> Iterator[Any] | None:
        """The pass to give the hook. None for a stream, which is read in place and put back."""
        if not isinstance(loader.dataset, IterableDataset):
            return control.side_pass(loader, epoch, hook)
        if loader.in_order and loader not in self._before:
            self._before[loader] = loader.state_dict()
        return None

    def state_of(self, loader: Loader) -> dict[str, Any]:
        """The loader's state, as if no hook had read from it."""
        return self._before.get(loader) or loader.state_dict()

    def epoch_of(self, loader: Loader) -> int:
        """The epoch of that state."""
        before = self._before.get(loader)
        return int(before["epoch"]) if before else control.saved_place(loader).epoch

    def put_back(self) -> bool:
        """Undo what hooks have read, and say whether there was any."""
        before, self._before = self._before, {}
        for loader, state in before.items():
            loader.load_state_dict(state)
        return bool(before)


def native_samplers(sampler: Any) -> list[NativeSampler[Any]]:
    """The native samplers at or beneath a sampler."""
    return [each for each in control.chain_of(sampler) if isinstance(each, NativeSampler)]


def exchange(value: Any, group: Any = None) -> list[Any]:
    """Collective: every process's `value`."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def of_all_ranks(states: list[Any], label: Any = None, group: Any = None) -> list[Any]:
    """Collective: states that every rank can load. `label` names the batch they were taken at."""
    same_batch = [theirs for at, theirs in exchange((label, states), group) if at == label]
    return [
        merge([state, *(theirs[index] for theirs in same_batch)]) if is_state(state) else state
        for index, state in enumerate(states)
    ]


def cause_of(error: StateError) -> str:
    """A refusal without the loader's own way out, which under a framework is another."""
    return str(error).replace(START_OVER, "").strip()


def read_record(kind: type[RecordT], fields: Any) -> RecordT | None:
    """The named tuple that a checkpoint's entry stands for, or None if the entry is damaged."""
    try:
        record = kind(**fields)
    except TypeError:
        return None
    hints = kind.__annotations__.items()
    return record if all(_fits(getattr(record, name), hint) for name, hint in hints) else None


def _fits(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    if origin is Literal:
        return value in get_args(hint)
    if origin is UnionType:
        return any(_fits(value, each) for each in get_args(hint))
    return isinstance(value, list | tuple if origin is tuple else origin or hint)
