"""`seed="torch"`, and telling a script whose order it means to vary that it does not."""

import weakref
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils import data

from seekloader.core.errors import Notices
from seekloader.core.ledger import Ledger
from seekloader.core.sized import length_of
from seekloader.generators import settings_of
from seekloader.loading.options import Options
from seekloader.loading.ranks.store import PATIENCE, Board, meeting_of, store_of
from seekloader.samplers.binding import Binding
from seekloader.topology import Topology

_PATIENCE = 30.0  # seconds
_SHORT = 1024
_MOST_PEEKS = 3
_MOST_REBUILDS = 2  # Two equal runs may be meant for comparison. A third is a loop.
_WRAPPERS: dict[type, str] = {
    data.TensorDataset: "tensors",
    data.Subset: "dataset",
    data.ConcatDataset: "datasets",
}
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
        kind = f"{type(dataset).__name__}/{split}"
        counted = split and not isinstance(dataset, data.IterableDataset)
        names = f"{kind}/{length_of(dataset) if counted else None}", kind
        _built.update(names)
        self._key, self._any_length = (f"{name}#{_built[name]}" for name in names)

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
                    board.first(self._any_length, own)
                    return board.first(self._key, own)
                # Ranks whose datasets differ in length must get as far as being told so.
                found = board.read(self._key)
                return found or (board.read(self._any_length) if waited > PATIENCE else None)

            self._seed, self._shared = int(board.wait(answer, "for the seed of rank 0")), True
        return self._seed


class SeedReview:
    """With no seed given, an order stays the same where torch's would not. One for each pass."""

    def __init__(self, ledger: Ledger, binding: Binding, ranks: Topology, options: Options) -> None:
        self._ledger, self._binding, self._ranks, self._options = ledger, binding, ranks, options
        self._afresh = not (ledger.progress.announced or any(ledger.progress.cursor[:3]))
        self._use: _Use | None = None
        for use in list(_uses):
            use.is_only_pass &= use._ledger() is not ledger

    def review(self, order: Any, last: bool, rows: Any = None) -> None:
        """Call it before each of a run's first two steps, if the order follows the seed."""
        binding, generator, ledger = self._binding, self._options.generator, self._ledger
        named = binding.restored_seed, binding.drawn_seed, binding.given_seed, binding.supplied_seed
        # A native sampler inside a wrapper may have been given one too.
        if named != (None,) * 4 or (generator is None and binding.seed):
            return
        if generator is None and _seeded_by_hand(self._ranks):
            ledger.notices.tell(
                "manual seed",
                f"torch.manual_seed({torch.initial_seed()}) has no effect on this loader's order "
                'and draws, which are those of seed 0 in every run. Pass seed="torch" for them to '
                "follow torch.manual_seed, or a number as seed=.",
            )
        if not self._afresh:
            return
        if self._use is None:
            self._use = _Use(self._options, (order, binding.seed, self._ranks), rows, ledger)
        if (
            self._use.repeats()
            if last or ledger.progress.cursor.step
            else self._use.is_drawn_again()
        ):
            ledger.notices.tell(
                "same order",
                "Another loader has shuffled this dataset, an equal one, or one read beside it, "
                "in the very same order, since both have one seed and start at epoch 0. If the "
                "loader is built anew each epoch, build it once or call loader.set_epoch(epoch). "
                'For loaders that differ, pass seed="torch".',
            )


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
    """An order that a loader has begun over a dataset, with no seed or epoch named."""

    def __init__(self, options: Options, order: Any, rows: Any, ledger: Ledger) -> None:
        self._order, self._generator, self._ledger = order, options.generator, weakref.ref(ledger)
        parts = _parts(options.dataset)
        # A stream may have to be read to be counted.
        sizes = [None if isinstance(p, data.IterableDataset) else length_of(p) for p in parts]
        self._name, self._ids = [rows, sizes, *map(type, parts)], [*map(id, parts)]
        # Where no table shows its rows, a dataset that is built anew is known by its settings.
        settings = [] if rows and rows.fingerprint else [*map(settings_of, parts)]
        self._most_rebuilds = _MOST_REBUILDS + bool(settings)  # Those say less than its rows would.
        self._recipe: list[Any] = [options.num_workers, options.rng, settings]
        self.is_only_pass, self._rebuilds = True, 0
        self._parts = [*map(_reference, parts, sizes)]
        self._is_past_peek = False
        self._beside = [use for use in self._alike() if use._step() == 1]
        _uses.append(self)

    def repeats(self) -> bool:
        """This one is past a peek. Did another shuffle the same rows alike, or keep in step?"""
        if not self._is_past_peek:
            self._count_rebuilds()
        self._is_past_peek = True
        zipped, self._beside = any(use._step() == 2 for use in self._beside), []
        repeated = any(use._is_past_peek for use in self._over_the_same())
        return zipped or repeated or self._rebuilds >= self._most_rebuilds

    def _count_rebuilds(self) -> None:
        """A loop builds equal data and loaders in a row, and makes one pass over each."""
        ledger, earlier = self._ledger(), self._alike()
        self._recipe.append(ledger and ledger.progress.cursor.position)  # the batch size
        inside_a_pass = any(use._step() for use in _uses if use._ledger() is not ledger)
        last = next((use for use in reversed(earlier) if use._is_past_peek), None)
        if last is not None and last.is_only_pass and not inside_a_pass:
            equal = (last._name, last._recipe) == (self._name, self._recipe)
            self._rebuilds = last._rebuilds + 1 if equal else 0

    def is_drawn_again(self) -> bool:
        """Whether loader after loader is built for one batch, which under torch is a random one."""
        return sum(not use._is_past_peek for use in self._over_the_same()) >= _MOST_PEEKS

    def _over_the_same(self) -> list["_Use"]:
        same = (use for use in self._alike() if (use._name, use._ids) == (self._name, self._ids))
        return [use for use in same if use._is_alive()]

    def _alike(self) -> list["_Use"]:
        others = (use for use in _uses if use._ledger() is not self._ledger())
        return [u for u in others if u._order == self._order and u._generator is self._generator]

    def _step(self) -> int | None:
        ledger = self._ledger()
        return ledger.progress.cursor.step if ledger and ledger.progress.open else None

    def _is_alive(self) -> bool:
        return all(part() is not None for part in self._parts)


_uses: deque[_Use] = deque(maxlen=16)


def _parts(dataset: Any) -> list[Any]:
    """What stays the same when a loop builds one of torch's wrappers anew."""
    name = _WRAPPERS.get(type(dataset))
    if name is None:
        return [dataset]
    held = [dataset.dataset] if name == "dataset" else getattr(dataset, name)
    return [part for inner in held for part in _parts(inner)]


def _reference(part: Any, size: int | None) -> Callable[[], object]:
    with suppress(TypeError):
        return weakref.ref(part)
    # Another short list could soon be at the same address.
    held = part if (size or 0) <= _SHORT else True
    return lambda: held
