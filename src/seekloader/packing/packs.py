"""Packing documents into rows of one length, from a stream or by a plan."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset

from seekloader.errors import whole_number
from seekloader.orders.keys import Indices
from seekloader.packing.batches import NO_LOSS, Pack
from seekloader.packing.best_fit import PackPlan
from seekloader.packing.documents import Document, read_document
from seekloader.packing.unmasked import note_masked
from seekloader.samplers.columns import Column, read_lengths

Overlong = Literal["cut", "shorten", "drop"]

_MAX_LENGTH = 2**24  # Such a pack takes 400 MB.
_OPEN_PACKS = 8  # Saved states depend on it: it decides what `pack(whole=True)` gives.


def pack(
    documents: Iterable[Any],
    length: int,
    *,
    eos: int | None = None,
    pad: int = 0,
    whole: bool = False,
    overlong: Overlong | None = None,
) -> Iterator[Pack]:
    """Join documents and cut them into packs of `length` tokens. Only the last pack is padded.

    A pack is a dict of `input_ids`; `position_ids`, which start at 0 in each piece of a document;
    and `labels`, which are -100 on padding, on masked tokens and on each piece's first token.

    Args:
        documents: Each is a sequence of token ids, or a mapping with `input_ids` and perhaps
            `labels`, `assistant_masks` or `completion_mask`. They are read only as far as the
            next pack needs.
        length: The tokens in a pack, at most 2**24.
        eos: A token to put after each document.
        pad: The token that fills a pack.
        whole: Cut no document that fits in a pack, and pad instead. Each goes into the fullest
            of up to 8 open packs that has room.
        overlong: For a document that does not fit. `"cut"` cuts it, even between a prompt and its
            answer. `"shorten"` keeps its first `length` tokens, and `"drop"` leaves it out; both
            imply `whole`. By default it is cut, unless an answer would lose its prompt.

    Returns:
        An iterator over the packs.

    Raises:
        ValueError: On reaching a document whose answer would lose its prompt.

    Example::

        >>> documents = [[11, 12, 13], [21, 22], [31]]
        >>> [row["input_ids"].tolist() for row in seekloader.pack(documents, 4)]
        [[11, 12, 13, 21], [22, 31, 0, 0]]
        >>> [row["input_ids"].tolist() for row in seekloader.pack(documents, 4, whole=True)]
        [[11, 12, 13, 31], [21, 22, 0, 0]]
    """
    form = _Format.checked(length, eos, pad, overlong)
    keeps_whole = whole or overlong in ("shorten", "drop")
    return (_keep_whole if keeps_whole else _join_and_cut)(iter(documents), form)


class PackedDataset(Dataset[Pack]):
    """Whole documents in packs of `length` tokens, chosen to leave little padding.

    Only a document longer than `length` is cut. The packs have the form that `pack` gives, and
    depend on the documents' lengths alone.

    Args:
        documents: A list or map-style dataset of documents, as `pack` takes them.
        length: The tokens in a pack, at most 2**24.
        lengths: Each document's number of tokens, without `eos`. By default every document is read
            once, here, to count them.
        eos: A token to put after each document.
        pad: The token that fills each pack.
        overlong: `"cut"`, `"shorten"` or `"drop"`, for a document longer than `length`, as in
            `pack`. By default it is cut, unless an answer would lose its prompt.

    Raises:
        ValueError: If an answer would lose its prompt. With `lengths`, no document is read here,
            so that shows when its pack is read.

    Example::

        >>> example = {"input_ids": [11, 12, 13], "completion_mask": [0, 0, 1]}
        >>> packs = seekloader.PackedDataset([example, [21, 22]], 6)
        >>> next(iter(seekloader.DataLoader(packs)))["labels"].tolist()
        [[-100, -100, 13, -100, 22, -100]]
    """

    def __init__(
        self,
        documents: Any,
        length: int,
        *,
        lengths: Column | None = None,
        eos: int | None = None,
        pad: int = 0,
        overlong: Overlong | None = None,
    ) -> None:
        form = self._format = _Format.checked(length, eos, pad, overlong)
        indexed = hasattr(documents, "__len__") and hasattr(documents, "__getitem__")
        if not indexed or isinstance(documents, IterableDataset | Mapping):
            raise TypeError(
                f"documents must be a list or a map-style dataset, but got a "
                f"{type(documents).__name__}. For a stream, use seekloader.pack()."
            )
        self.documents, count = documents, len(documents)
        if lengths is None or not count:
            counted = (len(self._read(number).ids) for number in range(count))
            sizes = np.fromiter(counted, np.int64, count)
        elif len(sizes := read_lengths(lengths)) != count:
            raise ValueError(
                f"lengths has {len(sizes)} entries, but there are {count} documents. Pass one "
                "length for each document."
            )
        self._sizes = sizes + form.added
        self._plan = PackPlan(form.kept(self._sizes), form.length)

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, index: int) -> Pack:
        row = _Row(self._format)
        for number, start, stop in self._plan[operator.index(index)]:
            document = self._read(number)
            planned = self._sizes[number] - self._format.added
            if len(document.ids) != planned:
                raise ValueError(
                    f"Document {number} has {len(document.ids)} tokens, but its pack was planned "
                    f"for {planned}. `lengths` must count each document's tokens without eos, and "
                    "a document must be equally long each time that it is read."
                )
            row.add(document, start, stop)
        return row.finish()

    def documents_at(self, index: int) -> list[int]:
        """The numbers of the documents in a pack, in their order there. No document is read.

        Example::

            >>> seekloader.PackedDataset([[11, 12, 13], [21, 22], [31]], 4).documents_at(0)
            [0, 2]
        """
        return [piece.document for piece in self._plan[operator.index(index)]]

    def attention_costs(self) -> Indices:
        """For each pack, the sum of its pieces' squared lengths. No document is read.

        The padding counts as a piece. `BalancedPackSampler` orders packs by these.

        Example::

            >>> seekloader.PackedDataset([[1, 2, 3, 4], [5, 6], [7, 8]], 4).attention_costs()
            array([16,  8])
        """
        return self._plan.costs()

    def _read(self, number: int) -> Document:
        document = read_document(self.documents[number], number)
        self._format.check_cuts(document, number, self._format.length)
        return document


class _Format(NamedTuple):
    length: int
    eos: int | None
    pad: int
    overlong: Overlong | None

    @classmethod
    def checked(cls, length: int, eos: int | None, pad: int, overlong: Any) -> "_Format":
        if overlong is not None and overlong not in get_args(Overlong):
            raise ValueError(
                f'overlong must be "cut", "shorten", "drop" or None, but got {overlong!r}.'
            )
        length = whole_number("length", length, 1, _MAX_LENGTH)
        eos = eos if eos is None else whole_number("eos", eos)
        return cls(length, eos, whole_number("pad", pad), overlong)

    @property
    def added(self) -> int:
        """Tokens that each document grows by."""
        return int(self.eos is not None)

    def kept(self, sizes: Any) -> Any:
        """How many tokens are packed, of one document or of each in an array."""
        if self.overlong == "shorten":
            return np.minimum(sizes, self.length)
        return sizes * (sizes <= self.length) if self.overlong == "drop" else sizes

    def check_cuts(self, document: Document, number: int, room: int) -> None:
        """It is to be cut after `room` tokens, and then after every `length`."""
        size = len(document.ids) + self.added
        if size <= room or self.overlong is not None or document.labels is document.ids:
            return
        cuts = range(room, size, self.length)
        if not any(document.loses_prompt(cut, bool(self.added)) for cut in cuts):
            return
        if size <= self.length:
            raise ValueError(
                f"Document {number} would be cut at the end of a pack, and its answer would lose "
                'its prompt. Pass whole=True to keep examples whole, or overlong="cut" to cut them.'
            )
        raise ValueError(
            f"Document {number} has {size} tokens and a pack holds {self.length}, so it would be "
            "cut, and its answer would lose its prompt. Make the packs longer, or choose for such "
            'examples: overlong="drop", "shorten" (keep the first tokens) or "cut".'
        )


class _Row:
    """A pack that is being filled."""

    def __init__(self, form: _Format) -> None:
        self._eos, self.room = form.eos, form.length
        self._ids = np.full(form.length, form.pad, np.int64)
        self._labels = np.full(form.length, NO_LOSS, np.int64)
        self._starts = [0]
        self._masked: NDArray[np.bool_] | None = None

    def add(self, document: Document, start: int, stop: int) -> None:
        """Append a piece. The token after the document's last is `eos`."""
        first, ids = self._starts[-1], document.ids[start:stop]
        end = first + len(ids)
        self._ids[first:end] = ids
        self._labels[first:end] = document.labels[start:stop]
        if self._eos is not None and stop > len(document.ids):
            self._ids[end] = self._labels[end] = self._eos
        # Models shift the labels, so this one would be predicted from the document before.
        self._labels[first] = NO_LOSS
        if document.masked is not None:
            if self._masked is None:
                self._masked = np.zeros(len(self._ids), bool)
            self._masked[first + 1 : end] = document.masked[start + 1 : stop]
        self._starts.append(first + stop - start)
        self.room -= stop - start

    def finish(self) -> Pack:
        """The padding counts as one more piece."""
        edges = np.array([*self._starts, len(self._ids)], np.int64)
        positions = np.arange(len(self._ids)) - edges[:-1].repeat(edges[1:] - edges[:-1])
        labels = torch.from_numpy(self._labels)
        if self._masked is not None:
            note_masked(labels, self._ids, self._masked)
        return Pack(
            input_ids=torch.from_numpy(self._ids),
            position_ids=torch.from_numpy(positions),
            labels=labels,
        )


def _join_and_cut(documents: Iterator[Any], form: _Format) -> Iterator[Pack]:
    row, added = _Row(form), form.added
    for number, given in enumerate(documents):
        document, start = read_document(given, number), 0
        size = len(document.ids) + added
        if size > row.room:
            form.check_cuts(document, number, row.room)
        while start < size:
            stop = min(start + row.room, size)
            row.add(document, start, stop)
            start = stop
            if not row.room:
                yield row.finish()
                row = _Row(form)
    if row.room < form.length:
        yield row.finish()


def _keep_whole(documents: Iterator[Any], form: _Format) -> Iterator[Pack]:
    rows: list[_Row] = []
    room = operator.attrgetter("room")
    for number, given in enumerate(documents):
        document = read_document(given, number)
        form.check_cuts(document, number, form.length)
        size = int(form.kept(len(document.ids) + form.added))
        for start in range(0, size, form.length):
            stop = min(start + form.length, size)
            row = min((row for row in rows if row.room >= stop - start), key=room, default=None)
            if row is None:
                rows.append(row := _Row(form))
            row.add(document, start, stop)
            if not row.room or len(rows) > _OPEN_PACKS:
                rows.remove(fullest := min(rows, key=room))
                yield fullest.finish()
    yield from (row.finish() for row in rows)
