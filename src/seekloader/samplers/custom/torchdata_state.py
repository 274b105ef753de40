"""What a state of torchdata's StatefulDataLoader holds, in its two shapes.

Torchdata is never imported.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from seekloader.errors import StateError
from seekloader.samplers.inherited import checked_generator
from seekloader.state.format import State, decode, is_state
from seekloader.validate import expect, read_as, read_int, reading

_FINISHED, _SNAPSHOT = "_iterator_finished", "_snapshot"


class TorchdataState(NamedTuple):
    """One rank's progress through an epoch. With workers, it is a snapshot and the steps since."""

    batches: int
    samples: int | None
    """The samples in those batches. Only torchdata's own batch sampler counts them."""
    later_batches: int
    finished: bool
    """The loop asked for a batch past the epoch's end."""
    generator: torch.Tensor | None
    """The state of the generator of torchdata's RandomSampler, at the epoch's start."""
    sampler_state: Any
    iterator_state: Any
    """The state of any other sampler's iterator."""

    @property
    def batch_size(self) -> int | None:
        """The size of the counted batches, if there are any and all are equal."""
        if not self.samples or not self.batches or self.samples % self.batches:
            return None
        return self.samples // self.batches


def is_torchdata_state(value: object) -> bool:
    keys = (_FINISHED, _SNAPSHOT, "_sampler_iter_yielded")
    return isinstance(value, Mapping) and not is_state(value) and any(key in value for key in keys)


def is_torchdata_shuffle(sampler: object) -> bool:
    """Whether this is torchdata's own RandomSampler, and no subclass from elsewhere."""
    kind = type(sampler)
    return kind.__name__ == "RandomSampler" and kind.__module__.startswith("torchdata.")


def state_of_native_sampler(saved: Any) -> State | None:
    """The state of one of our samplers, if `saved` is torchdata's and holds one."""
    if not is_torchdata_state(saved) or not is_state((found := read(saved)).sampler_state):
        return None
    if found.later_batches and not found.finished:
        raise StateError(
            f"The seekloader sampler in this torchdata state was saved {found.later_batches} "
            "step(s) before the rest. Load a checkpoint from a step that is a multiple of "
            "snapshot_every_n_steps."
        )
    state = decode(found.sampler_state)
    if found.finished and (state.place.position or found.later_batches):
        return state._replace(place=state.place.moved(state.place.epoch + 1))
    return state


@reading("the layout of this torchdata state")
def read(saved: Mapping[str, Any]) -> TorchdataState:
    main, fetchers, later = saved, [saved], 0
    if _SNAPSHOT in saved:
        main, later = saved[_SNAPSHOT]["_main_snapshot"], _count(saved, "_steps_since_snapshot")
        fetchers = list(saved[_SNAPSHOT]["_worker_snapshots"].values())
    _check_dataset(fetchers)
    finished = read_as(_FINISHED, saved[_FINISHED], bool)

    batches, samples = _count(main, "_sampler_iter_yielded"), None
    sampler, iterator = main["_index_sampler_state"], main["_sampler_iter_state"]
    if isinstance(iterator, Mapping) and "samples_yielded" in iterator:
        samples = _count(iterator, "samples_yielded")
        sampler, iterator = iterator.get("sampler_state"), iterator.get("sampler_iter_state")
    generator = None
    if isinstance(iterator, Mapping) and set(iterator) == {"yielded", "generator"}:
        agree = samples in (None, iterator["yielded"])
        expect(agree, "its sampler and its batch sampler disagree on the number of samples")
        samples, generator = _count(iterator, "yielded"), checked_generator(iterator["generator"])
        iterator = None
    return TorchdataState(batches, samples, later, finished, generator, sampler, iterator)


def _check_dataset(fetchers: list[Mapping[str, Any]]) -> None:
    if any(fetcher.get("fetcher_state") is not None for fetcher in fetchers):
        raise StateError(
            "This torchdata state was saved over an IterableDataset, and only those of map-style "
            "datasets can be opened. Finish the epoch with torchdata, then switch and call "
            "loader.seek(epoch)."
        )
    if any(fetcher.get("dataset_state") is not None for fetcher in fetchers):
        raise StateError(
            "This torchdata state also holds the dataset's own state, which would be lost. Give "
            "its 'dataset_state' to dataset.load_state_dict() yourself, set that entry to None, "
            "and load the rest. With workers there is one for each, in "
            "state['_snapshot']['_worker_snapshots']."
        )


def _count(holder: Mapping[str, Any], key: str) -> int:
    return read_int(key, holder[key])
