"""What the adapters share: side passes, cutting batches anew, and the ranks' states."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader, Driver
from seekloader.errors import START_OVER, StateError
from seekloader.integrations.patching import Patches
from seekloader.loader.driver import NativeSampler, PassHook, StateInfo
from seekloader.ranks.collectives import combine
from seekloader.samplers.custom.sampler import chain_of
from seekloader.seeding.rng import Borrowed, Seeder
from seekloader.workers.collate import quicker

Loader = DataLoader[Any]


class SidePasses:
    """The passes that hooks make over a train loader. In torch, looking never moves a loader."""

    def __init__(self) -> None:
        self._before: dict[Loader, dict[str, Any]] = {}  # of the streams that a hook has read

    def open(
        self, loader: Loader, epoch: int, hook: PassHook | None = None
    ) -> Iterator[Any] | None:
        """The pass to give the hook. None for a stream, which is read in place and put back."""
        if not (driver := Driver(loader)).info.is_stream:
            return driver.open_pass(hook, side_epoch=epoch)
        if loader.in_order and loader not in self._before:
            self._before[loader] = loader.state_dict()
        return None

    def state_of(self, loader: Loader) -> dict[str, Any]:
        """The loader's state, as if no hook had read from it."""
        return self._before.get(loader) or loader.state_dict()

    def epoch_of(self, loader: Loader) -> int:
        """The epoch of that state."""
        before = self._before.get(loader)
        return int(before["epoch"]) if before else Driver(loader).info.place.epoch

    def put_back(self) -> bool:
        """Undo what hooks have read, and say whether there was any."""
        before, self._before = self._before, {}
        for loader, state in before.items():
            loader.load_state_dict(state)
        return bool(before)


def sampler_of(loader: data.DataLoader[Any]) -> Any:
    """The outermost of a loader's samplers."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def samplers_in(sampler: Any, kind: Any = NativeSampler) -> list[Any]:
    """Those of that kind at or beneath a sampler."""
    return [each for each in chain_of(sampler) if isinstance(each, kind)]


def refuse_manual_commits(loader: Loader, framework: str) -> None:
    if not loader.auto_commit:
        raise ValueError(
            f"Leave auto_commit=False out of the train loader. Under {framework}, a checkpoint "
            "counts only the batches that its weights were trained on already."
        )


def leave_uncollated(loader: Loader, patches: Patches) -> Callable[[Any], Any]:
    """Have passes give lists of rows, to be cut anew. Returns what would have collated them."""
    collate = quicker(loader.collate_fn)
    patches.enter(Driver(loader).override(collate=False))
    return collate


@contextmanager
def seeded(loader: Loader, epoch: int, purpose: str, position: int) -> Iterator[None]:
    """For collating those rows: its draws resume exactly, and leave the loop's own alone."""
    with Borrowed():
        Seeder(loader.seed, epoch, purpose).seed(position)
        yield


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def exchange(value: Any, group: Any = None) -> list[Any]:
    """Collective: every process's `value`."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def read_ours(state: Any, others: Sequence[Any] = ()) -> StateInfo | None:
    """What a state says, with the parts of other ranks. None for anything but one of ours."""
    found = Driver.read(state, *others)
    return found if isinstance(found, StateInfo) else None


def of_all_ranks(states: list[Any], label: Any = None, group: Any = None) -> list[Any]:
    """Collective: states that every rank can load. `label` names the batch they were taken at."""
    joined = combine((label, states), _join_by_label, group)[label]
    return [own if whole is None else whole for own, whole in zip(states, joined, strict=True)]


def _join_by_label(parts: list[tuple[Any, list[Any]]]) -> dict[Any, list[Any]]:
    """None stands for a state that is not ours."""
    joined = {}
    for label in {label for label, _ in parts}:
        by_loader = zip(*(states for at, states in parts if at == label), strict=True)
        found = [read_ours(first, others) for first, *others in by_loader]
        joined[label] = [one and one.state for one in found]
    return joined


@contextmanager
def way_out(advice: str, where: object = None) -> Iterator[None]:
    """Give a `StateError` the framework's way out in place of the loader's, and name its file."""
    try:
        yield
    except StateError as error:
        cause = str(error).replace(START_OVER, "").strip()
        raise StateError(f"{where}: {cause} {advice}" if where else f"{cause} {advice}") from error
