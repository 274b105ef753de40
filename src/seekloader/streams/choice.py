"""Which kind of stream a dataset is. A library's adapter is imported only if it is in use."""

import sys
from importlib import import_module
from typing import Any

from torch.utils.data import IterDataPipe

from seekloader.streams.traits import PipeTraits, StreamTraits


def traits_of(dataset: Any) -> StreamTraits:
    if isinstance(dataset, IterDataPipe):
        return PipeTraits(dataset)
    # Only a program that has imported `datasets` can hold one of its streams.
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if isinstance(stream, type):
        held = (dataset, *getattr(dataset, "__dict__", {}).values())
        if found := [value for value in held if isinstance(value, stream)]:
            kind: StreamTraits = import_module("seekloader.streams.hugging_face").traits_of(
                dataset, found
            )
            return kind
    kind = StreamTraits(dataset)
    if "webdataset" in sys.modules:
        find = import_module("seekloader.streams.webdataset").unrepeatable_stage
        kind.unrepeatable = find(dataset)
    return kind
