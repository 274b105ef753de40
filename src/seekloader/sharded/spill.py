"""Keeping a lane's part of a shard in a temporary file, in the order in which it will be given.

A process has ten lanes or more, and cannot hold a whole shard for each.
"""

import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seekloader.sharded.shards import row_of
from seekloader.sharded.slots import ShardVisit
from seekloader.sharded.spill_pickle import ARRAYS, SamplePickler, is_kept_elsewhere, load
from seekloader.sources.fingerprints import bytes_in

logger = logging.getLogger("seekloader")

HELD = (list, tuple, *ARRAYS)
"""The sequences that a `HeldPart` takes."""

_SMALL = 2**20  # bytes of a shard that is not worth a file, if it fits in a window
_CHUNKS = 48  # of a shard, at least: 20 lanes then hold less than half a shard
_CHUNK_BYTES = 2**16  # of an array whose rows are so small that a window has fewer
_BLOCK = 8192  # rows
_LAYERS = 4  # pickles of one chunk
_TRIED = 64  # samples that free nothing, after which the rest are taken to be like them
_MOST_BYTES = 2**30  # that one call writes or reads
# Not any `Exception`: one of the script's own comes from its signal handler, and must reach it.
_COPY_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError)


class _File:
    """It has no name, so none is left after a kill, and no position, which a fork would share."""

    _sizes: ClassVar[dict[int, int]] = {}  # of all that are open, by their handles

    def __init__(self) -> None:
        # Descriptors and room are left for the job's own files.
        if len(self._sizes) >= os.sysconf("SC_OPEN_MAX") // 4:
            raise OSError("Too many files are open")
        file = tempfile.TemporaryFile(buffering=0, prefix="seekloader-")  # noqa: SIM115
        self._handle = file.fileno()
        self._sizes[self._handle] = 0
        weakref.finalize(self, self._close, file).atexit = False  # A handler at exit may read.

    @classmethod
    def _close(cls, file: IO[bytes]) -> None:
        del cls._sizes[file.fileno()]
        file.close()

    def append(self, data: bytes | memoryview) -> range:
        """As much stays free as all of this process's files take."""
        disk, start = os.fstatvfs(self._handle), self._sizes[self._handle]
        room = (disk.f_bavail * disk.f_frsize - sum(self._sizes.copy().values())) // 2
        if len(data) > min(room, _MOST_BYTES) or os.pwrite(self._handle, data, start) < len(data):
            raise OSError(f"There is too little room in {tempfile.gettempdir()}")
        self._sizes[self._handle] += len(data)
        return range(start, start + len(data))

    def read(self, place: range) -> bytes:
        return os.pread(self._handle, len(place), place.start)

    def read_into(self, buffer: memoryview, place: range) -> None:
        os.preadv(self._handle, [buffer], place.start)


class _Chunk(NamedTuple):
    """Some samples. Each pickle refers to the objects of the next, and the last to those `left`."""

    left: list[Any]
    written: tuple[range, ...] = ()
    """Where those lie in the file, or the rows of an array."""


class HeldPart:
    """A lane's part of a list, a tuple or an array: the rows at some `places` of its shuffle."""

    def __init__(self, samples: Any, visit: ShardVisit, places: range, window: int) -> None:
        self._visit, self._places, self._size, self._window = visit, places, len(samples), window
        self._length = min(self._size // _CHUNKS + 1, window)  # of a chunk
        self._chunks: dict[int, _Chunk] = {}
        self._floor = 0
        self._loaded: tuple[int, Any] = (-1, None)
        self._file: _File | None = None
        self._array = [samples]  # `is_kept_elsewhere` needs a holder.
        self._no_rows: Any = None  # of an array that is in the file, for its type and shape
        self._axes: list[int] = []  # in the order of their memory, as a row's copy has them
        if type(samples) in ARRAYS:
            is_dense = getattr(samples, "layout", torch.strided) is torch.strided
            self._may_spill = is_dense and (self._size > window or samples.nbytes > _SMALL)
        else:
            first = bytes_in(samples[0]) if 0 < self._size <= window else 0
            self._may_spill = self._size > window or self._size * first > _SMALL
            # The list itself is let go, so that its samples can be, and `read` may fill it again.
            self._take_samples()

    @property
    def array(self) -> Any:
        """The one that `read` returned, for as long as the rows are to be taken from it."""
        return self._array[0]

    def __getitem__(self, place: int) -> Any:
        """Once there is no `array`."""
        number, place = divmod(place, self._length)
        if self._loaded[0] != number:
            self._loaded = -1, None
            self._loaded = number, self._load(number)
        samples = self._loaded[1]
        return samples[place] if self._no_rows is None else row_of(samples, place)

    def __iter__(self) -> Iterator[Any]:
        """All its samples, each let go in its turn."""
        if (array := self.array) is not None:
            yield from (row_of(array, row) for _, rows in self._rows(self._window) for row in rows)
            return
        for place in range(len(self._places)):
            self.release(place)
            yield self[place]

    def release(self, floor: int) -> None:
        """No sample before that place will be asked for."""
        if floor > self._floor:
            for number in range(self._floor // self._length, floor // self._length):
                self._chunks.pop(number, None)
            self._floor = floor

    def spill(self, go_on: Callable[[], object]) -> None:
        """Move to the file what is yet to be given, as far as that frees memory."""
        if self._file is not None or not self._may_spill:
            return
        if self.array is not None and is_kept_elsewhere(self._array):
            return
        try:
            if isinstance(self.array, np.ndarray) and self.array.dtype.hasobject:
                self._take_samples()
            if self.array is None:
                self._write_samples(SamplePickler(), go_on)
            else:
                self._write_array(SamplePickler(), go_on)
        except (OSError, *_COPY_ERRORS) as error:
            # Without the file's name, which would make each warning a new one.
            _warn(f"{type(error).__name__}: {getattr(error, 'strerror', None) or error}")

    def _rows(self, length: int) -> Iterator[tuple[int, list[int]]]:
        """Each chunk that is yet to be given, with its rows. To find many at once is quicker."""
        block = max(_BLOCK // length, 1) * length
        for first in range(self._floor // length * length, len(self._places), block):
            rows = self._visit.rows(self._places[first : first + block], self._size)
            for start in range(0, len(rows), length):
                yield (first + start) // length, rows[start : start + length]

    def _take_samples(self) -> None:
        samples = self.array
        get = partial(row_of, samples) if type(samples) in ARRAYS else samples.__getitem__
        self._chunks = {n: _Chunk([*map(get, rows)]) for n, rows in self._rows(self._length)}
        self._array[0] = None

    def _write_array(self, pickler: SamplePickler, go_on: Callable[[], object]) -> None:
        array, self._may_spill = self.array, False  # Another try would find the same.
        if not (pickler.can_copy(array) and array.nbytes):
            return
        enough = min(_CHUNK_BYTES * self._size // max(array.nbytes, 1), _BLOCK)
        length = min(self._size // _CHUNKS + 1, max(self._window, enough))
        strides = array.stride() if isinstance(array, Tensor) else array.strides
        self._axes = [0, *sorted(range(1, array.ndim), key=lambda axis: -abs(strides[axis]))]
        array, file, chunks = _permuted(array, self._axes), _File(), {}
        for number, rows in self._rows(length):
            chunks[number] = _Chunk([], (file.append(_bytes_of(array[rows])),))
            go_on()
        self._file, self._chunks, self._length = file, chunks, length
        self._no_rows, self._array[0] = array[[]], None

    def _load(self, number: int) -> Any:
        samples, written = self._chunks[number]
        if self._file is None:
            return samples
        if (like := self._no_rows) is None:
            for place in reversed(written):
                samples = load(self._file.read(place), samples)
            return samples
        shape = min(self._length, len(self._places) - number * self._length), *like.shape[1:]
        rows = like.new_empty(shape) if isinstance(like, Tensor) else np.empty(shape, like.dtype)
        self._file.read_into(_bytes_of(rows), written[0])
        return _permuted(rows, np.argsort(self._axes).tolist())

    def _write_samples(self, pickler: SamplePickler, go_on: Callable[[], object]) -> None:
        for tried, number in enumerate(list(self._chunks)):
            if self._file is None and tried * self._length >= _TRIED:
                return
            # What only the samples of this chunk share is seen to be free once they have gone.
            for _ in range(_LAYERS):
                if not self._write_layer(number, pickler):
                    break
            go_on()

    def _write_layer(self, number: int, pickler: SamplePickler) -> bool:
        chunk = self._chunks[number]
        try:
            if not pickler.would_free(chunk.left):
                return False
            data, left = pickler.dump(chunk.left)
        except _COPY_ERRORS:  # such as a sample that is nested too deep
            return False
        self._file = self._file or _File()
        self._chunks[number] = _Chunk(left, (*chunk.written, self._file.append(data)))
        return True


class Spills:
    """Decides when the parts of one source go to their files. It is not for the lanes' threads."""

    def __init__(self) -> None:
        self._lanes: set[int] = set()
        self._latest: weakref.ref[HeldPart] | None = None

    @property
    def are_needed(self) -> bool:
        return len(self._lanes) > 1

    def add_lane(self, lane: int, go_on: Callable[[], object]) -> None:
        self._lanes.add(lane)
        self._spill_latest(go_on)

    def add(self, part: HeldPart, go_on: Callable[[], object]) -> None:
        self._spill_latest(go_on)  # `read` may have kept that shard until it read this one.
        self._latest = weakref.ref(part)
        self._spill_latest(go_on)

    def _spill_latest(self, go_on: Callable[[], object]) -> None:
        if self.are_needed and self._latest and (part := self._latest()) is not None:
            part.spill(go_on)


def _permuted(array: Any, axes: list[int]) -> Any:
    return array.permute(axes) if isinstance(array, Tensor) else array.transpose(axes)


def _bytes_of(rows: Any) -> memoryview:
    """Their own memory, if they are contiguous."""
    if isinstance(rows, Tensor):
        rows = rows.contiguous().view(-1).view(torch.uint8).numpy()
    return np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data


@cache
def _warn(reason: str) -> None:
    logger.warning(
        "A shard that read() returned cannot wait in a temporary file, so this process may hold "
        "one in memory for each lane. Set TMPDIR to a disk with room, or pass fewer lanes. %s",
        reason,
    )
