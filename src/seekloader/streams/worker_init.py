"""Telling whether `worker_init_fn` splits a stream by a count of its own, such as `args.workers`.

An epoch is finished by as many workers as began it. With another count in the script, they would
read other files than before, and only after the rows that a resume compares.
"""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from seekloader.errors import StateError
from seekloader.objects.walk import datasets_in
from seekloader.workers.worker import worker_info_as


class _WatchedInfo:
    def __init__(self, info: Any) -> None:
        self._info, self.was_counted = info, False

    @property
    def num_workers(self) -> Any:
        self.was_counted = True
        return self._info.num_workers

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_info"), name)


def cut_by_own_count(init: Callable[[], object]) -> str | None:
    """Call it, and name an attribute that it has shortened without asking how many workers run."""
    info = _WatchedInfo(get_worker_info())
    parts = datasets_in(info.dataset)
    before = _lengths(parts)
    with worker_info_as(info):
        init()
    cut = (key[1] for key, size in _lengths(parts).items() if 0 < size < before.get(key, 0))
    return None if info.was_counted else next(cut, None)


def other_count(attribute: str, workers: int) -> StateError:
    return StateError(
        f"worker_init_fn gives each worker a part of the dataset's `{attribute}` without reading "
        f"get_worker_info().num_workers. This epoch is finished as it was begun, with num_workers="
        f"{workers}, so parts for another number would lose or repeat rows. Split by "
        f"get_worker_info().num_workers, or resume with num_workers={workers}. If the parts are "
        "the same as before, pass checks=False."
    )


def _lengths(parts: list[Any]) -> dict[tuple[int, str], int]:
    return {
        (number, name): len(value)
        for number, part in enumerate(parts)
        for name, value in _visible(part).items()
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    }


def _visible(part: Any) -> ChainMap[str, Any]:
    return ChainMap(*(dict(getattr(one, "__dict__", {})) for one in (part, *type(part).__mro__)))
