"""`seed="torch"`, and telling a script whose order it means to vary that it does not."""

import weakref
from collections import Counter, deque
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import torch

from seekloader.core.errors import Notices
from seekloader.loading.options import Options
from seekloader.loading.ranks.store import Board, meeting_of, store_of
from seekloader.samplers.tracker import Tracker
from seekloader.topology import Topology

_PATIENCE = 30.0  # seconds
_SHORT = 1024
_built: Counter[str] = Counter()


class DrawnSeed:
    """A seed from torch's global generator. Called with the ranks, it gives data rank 0's.

    Rank 0 leaves its seed in the process group's store and waits for nobody. If an earlier start
    of the job has left one there, that one stands for all ranks, rank 0 too.
    """

    def __init__(self, dataset: Any, split: bool, notices: Notices) -> None:
        self._seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        self._split, self._notices, self._shared = split, notices, False
        # The n-th such loader of a rank meets the n-th of the others.
        name = f"{type(dataset).__name__}/{len(dataset) if split and _is_sized(dataset) else ''}"
        _built[name] += 1
        self._key = f"{name}/{_built[name]}"

    def __call__(self, ranks: Topology) -> int:
        if self._shared:
            return self._seed
        store = store_of(ranks)
        if store is None and ranks.world_size > 1:
            self._notices.tell(
                "unshared seed",
                'With seed="torch" the ranks take the seed of rank 0, but there is no process '
                "group to pass it through, so their orders may overlap. Call "
                "torch.distributed.init_process_group() first, or pass a number as seed=.",
            )
        elif store is not None:
            board, own = Board(store, ranks, "seekloader/seeds"), str(self._seed)

            def answer(waited: float) -> str | None:
                # A loader that is not split may be one that rank 0 never builds.
                if ranks.rank == 0 or (not self._split and waited > _PATIENCE):
                    return board.first(self._key, own)
                return board.read(self._key)

            self._seed, self._shared = int(board.wait(answer, "for the seed of rank 0")), True
        return self._seed


def _is_sized(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, torch.utils.data.IterableDataset)


def review_seed(tracker: Tracker, options: Options, afresh: bool) -> None:
    """With no seed given, the order stays the same where torch's would not.

    `afresh` says that the pass is past a peek at an epoch 0 that nobody named.
    """
    binding, notices, generator = tracker.binding, tracker.ledger.notices, options.generator
    named = (binding.restored_seed, binding.drawn_seed, binding.given_seed, binding.supplied_seed)
    # A native sampler inside a wrapper may have been given one too.
    if named != (None,) * 4 or (generator is None and binding.seed):
        return
    if not tracker.sampling.follows_seed():
        return
    if generator is None and _seeded_by_hand(tracker.topology):
        notices.tell(
            "manual seed",
            f"torch.manual_seed({torch.initial_seed()}) has no effect on this loader's order, "
            'which is that of seed 0 in every run. Pass seed="torch" for it to follow '
            "torch.manual_seed, or a number as seed=.",
        )
    if afresh:
        order = (tracker.sampling.identity(), binding.seed, tracker.topology)
        _tell_if_repeated(options.dataset, generator, order, notices)


def _seeded_by_hand(ranks: Topology) -> bool:
    """Whether all ranks have given torch one seed, and not 0. The last rank to ask finds out.

    Ranks that seed themselves differently are the reason why the order ignores that seed.
    """
    if not 0 < (seed := torch.initial_seed()) < 2**40:  # Left alone, torch picks 64 random bits.
        return False
    if ranks.world_size > 1 and (meeting := meeting_of(ranks)) is not None:
        with suppress(RuntimeError):  # The process that served the store may have ended.
            meeting.lobby.sign(f"manual seed {seed}")
            return meeting.lobby.count(f"manual seed {seed}") >= ranks.world_size
    return ranks.world_size == 1


class _Use:
    """An order that a loader has begun over a dataset object, with no seed or epoch named."""

    def __init__(self, dataset: Any, generator: Any, order: tuple[Any, ...], loader: Any) -> None:
        self.order, self.generator, self.loader = order, generator, weakref.ref(loader)
        self._name, self._held = (id(dataset), type(dataset), len(dataset)), None
        self._alive: Any = None
        with suppress(TypeError):
            self._alive = weakref.ref(dataset)
        if self._alive is None and len(dataset) <= _SHORT:
            self._held = dataset  # Another short list could soon be at the same address.

    def is_over(self, dataset: Any) -> bool:
        alive = self._alive is None or self._alive() is not None
        return alive and self._name == (id(dataset), type(dataset), len(dataset))


_uses: deque[_Use] = deque(maxlen=8)


def _tell_if_repeated(
    dataset: Any, generator: Any, order: tuple[Any, ...], notices: Notices
) -> None:
    """A loader is past a peek at `order`. Has another one shuffled the same rows alike?"""
    if not isinstance(dataset, Sized):
        return
    repeated = any(
        use.order == order
        and use.generator is generator
        and use.is_over(dataset)
        and use.loader() is not notices
        for use in _uses
    )
    _uses.append(_Use(dataset, generator, order, notices))
    if repeated:
        notices.tell(
            "same order",
            "Another loader has shuffled this dataset in the very same order, since both have one "
            "seed and start at epoch 0. If the loader is built anew each epoch, build it once or "
            'call loader.set_epoch(epoch). For loaders that differ, pass seed="torch".',
        )
