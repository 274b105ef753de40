"""Hugging Face streams inside a dataset, whose states it has put into its own.

Such a state leaves out a shuffle's buffer, is ignored in another epoch of its stream, and applies
again to every later pass. None of that shows in the next few rows. So each is loaded as a dict that
notes which stream takes it, wherever the dataset holds that stream, and that is taken only once.
"""

import sys
from collections.abc import Iterator
from typing import Any

_KEY = "examples_iterable"


def holds_stream_state(pickled: bytes) -> bool:
    return b"shard_example_idx" in pickled


def stages_of(stream: Any) -> Iterator[Any]:
    """Every stage of a stream's pipeline, those of all its sources included."""
    pending = [stream._ex_iterable]
    while pending:
        yield (stage := pending.pop())
        pending += getattr(stage, "ex_iterables", ())
        if hasattr(stage, "ex_iterable"):
            pending.append(stage.ex_iterable)


def is_shuffled(stream: Any) -> bool:
    return any(
        type(each).__name__ == "BufferShuffledExamplesIterable" for each in stages_of(stream)
    )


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
    """The states of this kind that have been loaded for one iterator."""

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
        if any(is_shuffled(state.stream) for state in self._states):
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
