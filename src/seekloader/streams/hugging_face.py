"""Hugging Face streams: how they are split, and when their own state can be trusted.

`datasets` has no public way to ask a stream how it was built, so this reads `_ex_iterable` and
`_distributed`. It imports nothing of that library until it meets one of its streams.
"""

import os
import sys
from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np

from seekloader.objects.copies import StandIns, replaced
from seekloader.orders.keys import derive_key
from seekloader.ranks.topology import Topology
from seekloader.sources.fingerprints import fingerprint
from seekloader.streams.traits import Splitter, StreamTraits

_KEY = "examples_iterable"


def hugging_face_traits(dataset: Any) -> StreamTraits | None:
    """None unless `dataset` is a Hugging Face stream, or has one among its attributes."""
    # Only a program that has imported `datasets` can hold one of its streams.
    stream_class = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if not isinstance(stream_class, type):
        return None
    held = (dataset, *getattr(dataset, "__dict__", {}).values())
    if not (streams := [value for value in held if isinstance(value, stream_class)]):
        return None
    if not all(hasattr(s, name) for s in streams for name in ("_ex_iterable", "_distributed")):
        raise RuntimeError(
            "This version of `datasets` builds its streams in a way that seekloader does not "
            "know, so it cannot tell whether they are split or shuffled. Upgrade seekloader, or "
            "install datasets 4.0 to 5.2."
        )
    traits = _HuggingFaceTraits(dataset) if streams[0] is dataset else StreamTraits(dataset)
    traits.inexact = any(map(_is_shuffled, streams))  # Its state leaves out the buffer.
    return traits


class _HuggingFaceTraits(StreamTraits):
    carries = False
    repeatable = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.name = "the Hugging Face stream"
        split = dataset._distributed
        self._split = None if split is None else (split.rank, split.world_size)
        self.is_split = split is not None and split.world_size > 1
        self._by_rows = split is not None and getattr(split, "strategy", None) == "examples"
        self._by_files = split is not None and getattr(split, "strategy", None) == "shards"
        self._shards = dataset._ex_iterable.num_shards
        self._signature = f"{derive_key(*map(_describe, _stages_of(dataset))):016x}"

    def splitter(self, topology: Topology, as_saved: bool) -> Splitter:
        if self._split == (topology.rank, topology.world_size):
            return "dataset"
        if self._split is not None and self._split[1] > 1:
            raise ValueError(
                f"The Hugging Face stream has been split for rank {self._split[0]} of "
                f"{self._split[1]}, but this process is data rank {topology.rank} of "
                f"{topology.world_size}. Leave split_dataset_by_node() out and the loader will "
                "split it, or pass shard=False to take it as it is."
            )
        return "kind" if as_saved else "loader"

    def view(self, dataset: Any, ranks: Topology, seed: int, epoch: int) -> Any:
        if ranks.world_size > 1:  # only to finish an epoch that an earlier release has split so
            from datasets.distributed import split_dataset_by_node

            whole, dataset = dataset, split_dataset_by_node(dataset, ranks.rank, ranks.world_size)
            dataset.set_epoch(whole.epoch)
        return dataset

    def reads_all(self, splitter: Splitter, world_size: int) -> bool:
        if splitter == "loader" or (splitter == "dataset" and self._split is None):
            return splitter == "loader"
        return self._by_rows or (not self._by_files and self._shards % world_size != 0)

    def signature(self) -> str:
        return self._signature

    def stand_ins(self, dataset: Any) -> StandIns:
        """Its stages hold the running pass's place, and `copy` would share even its attributes."""
        other = object.__new__(type(dataset))
        vars(other).update(vars(dataset), _ex_iterable=_copied(dataset._ex_iterable))
        self.forget_loaded(other)
        return replaced(dataset, other)

    def forget_loaded(self, view: Any) -> None:
        view.load_state_dict({})


def _copied(stage: Any) -> Any:
    stage = copy(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _copied(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = list(map(_copied, stage.ex_iterables))
    return stage


def _describe(stage: Any) -> str:
    """What decides which rows a stage gives, and in which order, with no machine's paths."""
    generator = getattr(stage, "generator", None)
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(stage, "n"):  # skip() and take()
        return str(stage.n)
    lists = (value for value in getattr(stage, "kwargs", {}).values() if isinstance(value, list))
    return repr([[len(shards), *map(_name, shards[:8])] for shards in lists])


def _name(shard: Any) -> Any:
    if isinstance(shard, sys.modules["datasets"].Dataset):
        return fingerprint(shard.with_format("arrow")[:1].to_pylist()) if len(shard) else None
    if isinstance(shard, str):
        return os.path.basename(shard)
    if isinstance(shard, list | tuple):
        return [_name(part) for part in shard[:2]]
    return shard if isinstance(shard, int) else None


def _stages_of(stream: Any) -> Iterator[Any]:
    """Every stage of a stream's pipeline, those of all its sources included."""
    pending = [stream._ex_iterable]
    while pending:
        yield (stage := pending.pop())
        pending += getattr(stage, "ex_iterables", ())
        if hasattr(stage, "ex_iterable"):
            pending.append(stage.ex_iterable)


def _is_shuffled(stream: Any) -> bool:
    return any(
        type(each).__name__ == "BufferShuffledExamplesIterable" for each in _stages_of(stream)
    )


# A stream inside another dataset.


def holds_stream_state(pickled: bytes) -> bool:
    return b"shard_example_idx" in pickled


class _NestedState(dict[str, Any]):
    stream: Any = None
    epoch = 0
    """That of the stream, as it first looked at this state."""
    is_taken = is_spent = False

    def __bool__(self) -> bool:
        return not self.is_spent

    def __getitem__(self, key: str) -> Any:
        caller = sys._getframe(1)
        if hasattr(stream := caller.f_locals.get("self"), "_ex_iterable"):
            if self.stream is None:
                self.stream, self.epoch = stream, getattr(stream, "epoch", 0)
            if key == _KEY:  # In a worker, `_iter_pytorch` takes it once more.
                outer = caller.f_back and caller.f_back.f_code.co_name
                self.is_taken, self.is_spent = True, outer != "_iter_pytorch"
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()) if self else [],)


class NestedStates:
    """The states of Hugging Face streams that a dataset has put into its own, for one iterator.

    Such a state leaves out a shuffle's buffer, is ignored in another epoch of its stream, and
    applies again to every later pass. None of that shows in the next few rows. So each is loaded as
    a dict that notes which stream takes it, wherever the dataset holds that, and can be taken once.
    """

    def __init__(self) -> None:
        self._states: list[_NestedState] = []
        self._is_hidden = False

    def watch(self, state: Any, pickled: bytes) -> Any:
        """What to load in place of `state`, which has come out of `pickled`."""
        if not holds_stream_state(pickled):
            return state
        state = self._wrap(state)
        self._is_hidden = not self._states
        return state

    @property
    def is_untouched(self) -> bool:
        """Whether there are such states, and no stream has begun since they were loaded."""
        return bool(self._states) and all(state.stream is None for state in self._states)

    def doubt(self) -> str | None:
        """After the first rows: why those that follow may not be the saved run's."""
        if self._is_hidden or not all(state.is_taken for state in self._states):
            return "has not gone on from it, as in another of its epochs"
        if any(_is_shuffled(state.stream) for state in self._states):
            return "is shuffled, and leaves its buffer out of that"
        return None

    def release(self) -> None:
        for state in self._states:
            state.is_spent = True

    def undo(self) -> None:
        """The iterator was a trial. A dataset's state may not hold its streams' epochs."""
        for state in self._states:
            if state.stream is not None:
                state.stream.set_epoch(state.epoch)

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, dict):
            if _KEY in value and "epoch" in value:
                self._states.append(_NestedState(value))
                return self._states[-1]
            value.update({key: self._wrap(item) for key, item in value.items()})
        elif type(value) in (list, tuple):
            return type(value)(map(self._wrap, value))
        return value
