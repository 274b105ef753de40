"""Which kind of stream a dataset is. A library's adapter is imported only if it is in use."""

import sys
from importlib import import_module
from typing import Any

from torch.utils.data import IterDataPipe

from seekloader.streams.kinds import Kind, PipeKind


def kind_of(dataset: Any) -> Kind:
    if isinstance(dataset, IterDataPipe):
        return PipeKind(dataset)
    # Only a program that has imported `datasets` can hold one of its streams.
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if isinstance(stream, type):
        held = (dataset, *getattr(dataset, "__dict__", {}).values())
        if found := [value for value in held if isinstance(value, stream)]:
            kind: Kind = import_module("seekloader.streams.hugging_face").kind_of(dataset, found)
            return kind
    kind = Kind(dataset)
    if "webdataset" in sys.modules:
        find = import_module("seekloader.streams.webdataset").unrepeatable_stage
        kind.unrepeatable = find(dataset)
    return kind
