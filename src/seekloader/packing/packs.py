"""Packing documents into rows of one length, in the form that keeps attention inside each."""

import operator
import reprlib
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset

from seekloader.errors import whole_number
from seekloader.packing.best_fit import PackPlan
from seekloader.samplers.columns import Column, read_lengths

Pack = dict[str, torch.Tensor]

_NO_LOSS = -100  # the label that torch's cross entropy ignores
_MAX_LENGTH = 2**31 - 1


def pack(
    documents: Iterable[Any], length: int, *, eos: int | None = None, pad: int = 0
) -> Iterator[Pack]:
    """Join documents and cut them into packs of `length` tokens. Only the last pack is padded.

    A pack has `input_ids`; `position_ids`, which start at 0 in each piece of a document; and
    `labels`, which are -100 on padding and on each piece's first token.

    Args:
        documents: Each is a sequence of token ids, or a mapping with `input_ids` and perhaps
            `labels`. They are read only as far as the next pack needs.
        eos: A token to put after each document.
        pad: The token that fills the last pack.
    """
    return _join_and_cut(iter(documents), _Format.checked(length, eos, pad))


class PackedDataset(Dataset[Pack]):
    """Whole documents in packs of `length` tokens, chosen to leave little padding.

    Only a document longer than `length` is cut. The packs have the form that `pack` gives, and
    depend on the documents' lengths alone.

    Args:
        documents: A list or map-style dataset of documents, as `pack` takes them.
        lengths: Each document's number of tokens, without `eos`. By default every document is read
            once, here, to count them.
        eos: A token to put after each document.
        pad: The token that fills each pack.
    """

    def __init__(
        self,
        documents: Any,
        length: int,
        *,
        lengths: Column | None = None,
        eos: int | None = None,
        pad: int = 0,
    ) -> None:
        self._format = _Format.checked(length, eos, pad)
        indexed = hasattr(documents, "__len__") and hasattr(documents, "__getitem__")
        if not indexed or isinstance(documents, IterableDataset | Mapping):
            raise TypeError(
                f"documents must be a list or a map-style dataset, but got a "
                f"{type(documents).__name__}. For a stream, use seekloader.pack()."
            )
        self.documents, count = documents, len(documents)
        if lengths is None or not count:
            counted = (len(_read(documents[number], number).ids) for number in range(count))
            sizes = np.fromiter(counted, np.int64, count)
        elif len(sizes := read_lengths(lengths)) != count:
            raise ValueError(
                f"lengths has {len(sizes)} entries, but there are {count} documents. Pass one "
                "length for each document."
            )
        self._plan = PackPlan(sizes + self._format.added, self._format.length)

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, index: int) -> Pack:
        row = _Row(self._format)
        for number, start, stop in self._plan[operator.index(index)]:
            document = _read(self.documents[number], number)
            planned = self._plan.lengths[number] - self._format.added
            if len(document.ids) != planned:
                raise ValueError(
                    f"Document {number} has {len(document.ids)} tokens, but its pack was planned "
                    f"for {planned}. `lengths` must count each document's tokens without eos, and "
                    "a document must be equally long each time that it is read."
                )
            row.add(document, start, stop)
        return row.finish()

    def documents_at(self, index: int) -> list[int]:
        """The numbers of the documents in a pack, in their order there. No document is read."""
        return [piece.document for piece in self._plan[operator.index(index)]]


class _Format(NamedTuple):
    length: int
    eos: int | None
    pad: int

    @classmethod
    def checked(cls, length: int, eos: int | None, pad: int) -> "_Format":
        length = whole_number("length", length, 1, _MAX_LENGTH)
        return cls(
            length, eos if eos is None else whole_number("eos", eos), whole_number("pad", pad)
        )

    @property
    def added(self) -> int:
        """Tokens that each document grows by."""
        return int(self.eos is not None)


class _Document(NamedTuple):
    ids: NDArray[np.integer[Any]]
    labels: NDArray[np.integer[Any]]


class _Row:
    """A pack that is being filled."""

    def __init__(self, form: _Format) -> None:
        self._eos, self.room = form.eos, form.length
        self._ids = np.full(form.length, form.pad, np.int64)
        self._labels = np.full(form.length, _NO_LOSS, np.int64)
        self._starts = [0]

    def add(self, document: _Document, start: int, stop: int) -> None:
        """Append a piece. The token after the document's last is `eos`."""
        first, ids = self._starts[-1], document.ids[start:stop]
        end = first + len(ids)
        self._ids[first:end] = ids
        self._labels[first:end] = document.labels[start:stop]
        if self._eos is not None and stop > len(document.ids):
            self._ids[end] = self._labels[end] = self._eos
        # Models shift the labels, so this one would be predicted from the document before.
        self._labels[first] = _NO_LOSS
        self._starts.append(first + stop - start)
        self.room -= stop - start

    def finish(self) -> Pack:
        """The padding counts as one more piece."""
        edges = np.array([*self._starts, len(self._ids)], np.int64)
        positions = np.arange(len(self._ids)) - edges[:-1].repeat(edges[1:] - edges[:-1])
        return {
            "input_ids": torch.from_numpy(self._ids),
            "position_ids": torch.from_numpy(positions),
            "labels": torch.from_numpy(self._labels),
        }


def _join_and_cut(documents: Iterator[Any], form: _Format) -> Iterator[Pack]:
    row, added = _Row(form), form.added
    for number, given in enumerate(documents):
        document, start = _read(given, number), 0
        size = len(document.ids) + added
        while start < size:
            stop = min(start + row.room, size)
            row.add(document, start, stop)
            start = stop
            if not row.room:
                yield row.finish()
                row = _Row(form)
    if row.room < form.length:
        yield row.finish()


def _read(document: Any, number: int) -> _Document:
    if isinstance(document, list) or not isinstance(document, Mapping):
        ids = _tokens(document, number)
        return _Document(ids, ids)
    if "input_ids" not in document:
        raise ValueError(
            f"Document {number} has no input_ids, only {reprlib.repr(list(document))}. Tokenise "
            "the documents before packing them."
        )
    ids, labels = _tokens(document["input_ids"], number), document.get("labels")
    labels = ids if labels is None else _tokens(labels, number)
    if len(labels) != len(ids):
        raise ValueError(
            f"Document {number} has {len(ids)} input_ids and {len(labels)} labels. Give each token "
            "a label, or -100 for none."
        )
    mask = document.get("attention_mask")
    if mask is not None and len(mask) and not (mask[0] and mask[-1]):
        raise ValueError(
            f"Document {number} is padded: its attention_mask holds zeros. The padding would be "
            "trained on as text. Tokenise with padding=False."
        )
    return _Document(ids, labels)


def _tokens(values: Any, number: int) -> NDArray[np.integer[Any]]:
    try:
        if isinstance(values, list):  # Tokenizers give lists, and NumPy takes twice as long.
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
        tokens = np.asarray(memoryview(values) if isinstance(values, bytes) else values)
        if tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not tokens.size):
            return tokens
    except (TypeError, ValueError, struct.error):
        pass
    raise TypeError(
        f"Document {number} holds {reprlib.repr(values)}, but a document is one flat sequence of "
        "integer token ids, or a mapping with input_ids."
    )
