"""Lists and arrays wait in temporary files, so that ten lanes do not hold ten shards."""

import gc
import io
import os
import pickle
import sys
import tempfile
import threading
import tracemalloc
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from seekloader import DataLoader, ShardedStream, pack
from seekloader.packing.batches import Pack
from seekloader.sharded import spill
from seekloader.sharded.slots import ShardVisit
from seekloader.sources.fingerprints import fingerprint, long_fingerprint
from tests.support.shards import Logged, count_up, flat, loader_of, noisy, simulate, stream_of

Pair = namedtuple("Pair", "number text")


@dataclass
class Row:
    number: int
    other: object = None


class Indexed:
    """A sequence of the user's own class, which is never copied: it gives the order to expect."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


@pytest.fixture
def written(monkeypatch):
    """The sizes of all that goes to a file in this process."""
    sizes, append = [], spill._File.append
    monkeypatch.setattr(
        spill._File, "append", lambda file, data: sizes.append(len(data)) or append(file, data)
    )
    return sizes


def rows_of(read, shards=3, **options):
    return flat(loader_of(ShardedStream(range(shards), read, window=12), 8, **options))


@pytest.mark.parametrize("size", [200, 1500])
@pytest.mark.parametrize(("batch_size", "options"), [(1, {}), (32, {}), (32, {"concurrency": 1})])
def test_a_process_holds_little_more_than_one_list(size, batch_size, options):
    class Counted:
        pass

    def count(samples):
        most.append(sys.getrefcount(Counted) - none)  # Each instance refers to its class.
        return samples

    most, none = [], sys.getrefcount(Counted)
    stream = ShardedStream(range(20), lambda _: count([Counted() for _ in range(size)]))
    loader = loader_of(stream, batch_size, collate_fn=lambda rows: len(count(rows)), **options)
    assert sum(islice(loader, 80)) == 80 * batch_size
    assert size <= max(most) <= 1.5 * size


HOLDERS = {
    "array": lambda array: array,
    "view": lambda array: array.reshape(-1, 2)[1:],
    "tensor": torch.from_numpy,
    "rows": list,
    "rows of a tensor": lambda array: torch.from_numpy(array).unbind(),
    "one row twice": lambda array: [{"input_ids": row, "labels": row} for row in array],
    "packs": lambda array: [Pack(input_ids=row) for row in torch.from_numpy(array)],
    "objects": lambda array: [Row(0, Row(1, Pair(row, ""))) for row in array],
    "array of objects": lambda array: np.array([Row(0, row) for row in array]),
    "table of objects": lambda array: np.array([("", row) for row in array], object),
    "big-endian": lambda array: array.view(">i8"),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_the_memory_of_a_shard_is_free_before_the_next_is_read(kind, written):
    arrays, held = [], []

    def read(shard):
        held.append(sum(array() is not None for array in arrays))
        arrays.append(weakref.ref(array := np.full((150, 256), shard)))
        return HOLDERS[kind](array)

    assert len(next(iter(loader_of(ShardedStream(range(10), read), 20)))) == 20
    assert held == [0] * 10 and 1 <= sum(written) / (10 * 149 * 256 * 8) < 1.2


def test_so_is_it_outside_the_loader():
    arrays = []

    def read(shard):
        arrays.append(weakref.ref(array := np.full((150, 4), shard)))
        return [Row(shard, row) for row in array] if shard % 2 else array

    samples = iter(ShardedStream(range(10), read))
    assert len(list(islice(samples, 20))) == 20 and [array() for array in arrays] == [None] * 10


def test_so_is_one_that_read_keeps_until_it_has_the_next():
    arrays, kept = [], [None]

    def read(shard):
        arrays.append(weakref.ref(array := np.full((150, 4), shard)))
        kept[0] = list(array) if shard % 2 else array
        return kept[0]

    next(batches := iter(loader_of(ShardedStream(range(10), read), 20, collate_fn=len)))
    assert sum(array() is not None for array in arrays) == 1 and next(batches) == 20


def test_few_large_samples_go_to_a_file_and_few_small_ones_do_not(written):
    list(loader_of(ShardedStream(range(10), lambda _: [os.urandom(99) for _ in range(9)]), 20))
    assert not written
    list(loader_of(ShardedStream(range(2), lambda _: [os.urandom(2**18) for _ in range(9)]), 20))
    assert sum(written) > 18 * 2**18


def test_the_digest_of_a_list_is_as_saved_and_holds_no_copy_of_it():
    rows = [{"text": f"{n}" * 999, "x": [0.5] * 9, "y": np.ones(n % 2 * 9000)} for n in range(500)]
    for some in ([], [[b"", 1.5]], [torch.ones(10**5), 2, 3, 4], [rows]):
        assert long_fingerprint(some) == fingerprint(some, whole=True)
    tracemalloc.start()
    long_fingerprint([rows])
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < 2**18


def described(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.requires_grad, value.tolist(), vars(value)
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.flags.writeable, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, described(one)) for key, one in value.items()]
    return type(value), [*map(described, value)] if isinstance(value, list | tuple) else value


def test_samples_come_back_as_they_were(written):
    def sample(n):
        numbers = torch.arange(n, n + 12)
        types = (torch.bfloat16, torch.uint16, torch.bool, torch.complex64, torch.complex128)
        tensors = [numbers.to(dtype) for dtype in types]
        tensors += numbers[0], numbers[:0], numbers.view(3, 4).T, torch.nn.Parameter(torch.ones(1))
        arrays = [np.full(2, n).astype(kind) for kind in (">i4", "U5", "M8[s]", "i2,f4", object)]
        arrays += np.frombuffer(bytes([n % 256] * 8)), np.array(n), np.ma.array([n], mask=[0])
        others = Row(n), Pair(n, "é" * n), OrderedDict(a=n), Pack(a=[n] * 20), {n}, np.float32(n)
        return tensors, arrays, others, [n, 0.5, True, None, 2**70] * 3, bytearray(n)

    def read(shard):
        return [sample(20 * shard + n) for n in range(20)]

    expected = rows_of(lambda shard: Indexed(read(shard)))
    assert not written
    assert described(rows_of(read)) == described(expected) and written


@pytest.mark.parametrize("make", [np.array, torch.tensor, partial(torch.tensor, dtype=torch.half)])
@pytest.mark.parametrize("shape", [(60,), (30, 2)])
def test_so_do_the_rows_of_an_array(make, shape, written):
    def read(shard):
        return make([*range(60 * shard, 60 * shard + 60)]).reshape(shape)

    expected = rows_of(lambda shard: Indexed(read(shard)))
    assert described(rows_of(read)) == described(expected) and written


@pytest.mark.parametrize("workers", [0, 1])
def test_copies_of_packs_keep_their_boundaries(workers, written):
    def read(shard):
        return [
            {"input_ids": one["input_ids"], "position_ids": one["position_ids"]}
            for one in pack([[5, 6, 7]] * 40, 4)
        ]

    loader = DataLoader(ShardedStream(range(3), read, window=12), 6, num_workers=workers)
    assert all("cu_seq_lens_q" in batch for batch in loader) and (written or workers)


def test_what_samples_share_is_not_copied(written):
    vocabulary, text, marker = dict.fromkeys(range(10**4)), "x" * 10**5, object()
    rows = rows_of(lambda _: [(Row(n, vocabulary), [text], marker) for n in range(50)])
    assert all(row.other is vocabulary and one[0] is text and m is marker for row, one, m in rows)
    assert 0 < sum(written) < 150 * 200


@pytest.mark.parametrize("wrap", [list, lambda rows: rows])
@pytest.mark.parametrize(
    "windows",
    [lambda: sliding_window_view(np.arange(600), 300), lambda: torch.arange(600).unfold(0, 300, 1)],
)
def test_views_that_overlap_do_not_fill_the_disk(windows, wrap, written):
    assert sorted(int(row[0]) for row in rows_of(lambda _: wrap(windows()), 2))[::2] == [
        *range(301)
    ]
    assert sum(written) <= 2 * 5 * 600 * 8


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_nothing_is_written_that_would_free_no_memory(tmp_path, written):
    kept = [Row(n) for n in range(100)], np.zeros((100, 2)), torch.zeros(100, 2)
    torch.save(kept[2], tmp_path / "tensor")
    kept[1].tofile(tmp_path / "array")
    mapped = partial(np.memmap, tmp_path / "array", float, "r", shape=(100, 2))
    for read in (
        *(lambda _, rows=rows: rows for rows in kept),
        *(lambda _, rows=rows: rows[:] for rows in kept),
        lambda _: mapped(),
        lambda _: np.asarray(mapped())[:, :1],
        lambda _: list(mapped()),
        lambda _: torch.from_numpy(mapped()),
        lambda _: torch.load(tmp_path / "tensor", mmap=True),
        lambda _: list(torch.load(tmp_path / "tensor", mmap=True)),
        lambda _: range(100),
    ):
        assert len(rows_of(read)) == 300 and not written
    assert len(flat(loader_of(stream_of([2000], lambda shard: [*count_up(shard)])))) == 2000
    assert not written  # It is the only lane.


class Forgets(Row):
    def __getstate__(self):
        return {"number": self.number}


class NeverLoads(dict):
    __getattr__ = dict.__getitem__


class SeldomLoads(Row):
    def __setstate__(self, state):
        vars(self).update(state, other=1 // (state["number"] != 17))


class Closes(Row):
    def __del__(self):
        self.other.append(self.number)


def test_what_a_pickle_would_not_give_back_stays_in_memory():
    def numbers(make):
        return rows_of(lambda shard: [make(40 * shard + n) for n in range(40)])

    assert all(row.other.acquire(False) for row in numbers(lambda n: Row(n, threading.Lock())))
    assert {row.other for row in numbers(lambda n: Forgets(n, "kept"))} == {"kept"}
    for make in (lambda n: NeverLoads(number=n), partial(SeldomLoads, other=1)):
        assert sorted(row.number for row in numbers(make)) == [*range(120)]
    closed = []
    assert len(rows := numbers(partial(Closes, other=closed))) == len(rows) == 120 and not closed


class Scaled(Pair):
    def __new__(cls, number):
        return super().__new__(cls, number / 2, "")

    def __getnewargs__(self):
        return (self.number,)


class Prefixed(str):
    def __new__(cls, number):
        return super().__new__(cls, f"<s>{number}")


class Collects(OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, [*self.get(key, ()), value])


class Blanks(Row):
    def __getstate__(self):
        return {**vars(self), "other": None}


class Slotted:
    __slots__ = ("__private", "number", "unset")

    def __init__(self, number):
        self.number, self.__private = number, [number]

    def __reduce__(self):
        return Slotted, (0,)

    def __repr__(self):
        return f"{self.number} {self.__private} {hasattr(self, 'unset')}"


@pytest.mark.parametrize(
    "make",
    [
        *(Scaled, Prefixed, Slotted),
        lambda n: Collects(b=n, a=n),
        lambda n: Blanks(n, None if n % 7 else "seldom"),
        lambda n: {*range(n, n + 900, 8)} - {*range(n, n + 700)},
        lambda n: SimpleNamespace(counts=defaultdict(int, a=n)),
    ],
)
def test_a_class_has_no_say_in_how_its_samples_come_back(make, written):
    def read(shard):
        return [[make(40 * shard + n)] for n in range(40)]

    expected = rows_of(lambda shard: Indexed(read(shard)))
    assert repr(rows_of(read)) == repr(expected) and written


def test_a_sample_is_not_finalized_before_its_turn():
    def make(number):
        weakref.finalize(row := Row(number), gone.append, number)
        return {"row": row}

    gone = []
    assert len(rows := rows_of(lambda _: [*map(make, range(40))])) == len(rows) == 120 and not gone


@pytest.mark.parametrize("kind", ["RGB", "I;16", "1", "palette", "opened"])
def test_images_come_back_as_they_were(kind, written):
    images = pytest.importorskip("PIL.Image")

    def make(number):
        image = images.fromarray(np.random.RandomState(number).randint(0, 256, (64, 64, 4), "u1"))
        if kind == "opened":
            image.convert("RGB").save(file := io.BytesIO(), "JPEG")
            (image := images.open(file)).load()
            return image
        return image.quantize(8) if kind == "palette" else image.convert("L").convert(kind)

    def seen(read):
        return [(type(one), one.format, one.convert("RGBA").tobytes()) for one in rows_of(read)]

    assert seen(lambda _: [*map(make, range(20))]) == seen(
        lambda _: Indexed([*map(make, range(20))])
    )
    assert kind == "palette" or sum(written) > 60 * len(make(0).tobytes())


def test_what_a_tokenizer_returns_goes_to_the_file(written):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    def read(shard):
        return [tokenizer("a b " * (100 + n)) for n in range(20)]

    def seen(read):
        return [(one.data, one.n_sequences, one.word_ids()) for one in rows_of(read)]

    assert seen(read) == seen(lambda shard: Indexed(read(shard))) and sum(written) > 60 * 4000


@pytest.mark.parametrize("wrap", [list, lambda rows: rows])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_channels_stay_last(wrap, convert, written):
    def read(shard):
        return wrap(convert(np.arange(20 * 60).reshape(20, 4, 5, 3).transpose(0, 3, 1, 2)))

    def seen(read):
        return [(row.tolist(), np.asarray(row).strides) for row in rows_of(read)]

    assert seen(read) == seen(lambda shard: Indexed(read(shard))) and written


def test_a_shard_may_be_a_sparse_tensor():
    assert len(rows_of(lambda _: torch.eye(3).to_sparse())) == 9


def test_an_error_from_a_signal_handler_is_not_swallowed(monkeypatch):
    class Preempted(Exception):
        pass

    def pwrite(*_):
        raise Preempted

    monkeypatch.setattr(os, "pwrite", pwrite)
    with pytest.raises(Preempted):
        rows_of(lambda _: [[n] for n in range(50)])


def test_the_files_together_leave_half_of_the_disk_free(monkeypatch):
    def disk(_):
        free = 10**6 - sum(sizes)
        return SimpleNamespace(f_bavail=free, f_frsize=1, f_blocks=10**6, f_bfree=free)

    def pwrite(handle, data, offset, write=os.pwrite):
        sizes.append(len(data))
        return write(handle, data, offset)

    gc.collect()
    sizes = []
    for name, function in (("statvfs", disk), ("fstatvfs", disk), ("pwrite", pwrite)):
        monkeypatch.setattr(os, name, function)
    stream = ShardedStream(range(10), lambda _: [os.urandom(1000) for _ in range(200)])
    assert len(next(iter(loader_of(stream, 20)))) == 20 and 400_000 < sum(sizes) <= 500_000


@pytest.mark.parametrize("make", [list, np.array])
@pytest.mark.parametrize("fault", ["full", "missing", "descriptors"])
def test_without_room_on_disk_the_shards_are_held(make, fault, monkeypatch, tmp_path, caplog):
    def read(shard):
        return make(range(1000 * shard, 1000 * shard + 99))

    def pwrite(handle, data, offset, write=os.pwrite):
        return write(handle, data[: max(200 - offset, 0)], offset)

    expected = rows_of(read)
    spill._warn.cache_clear()
    if fault == "full":
        monkeypatch.setattr(os, "pwrite", pwrite)
    elif fault == "missing":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    else:
        monkeypatch.setattr(os, "sysconf", lambda _: 4)
    assert rows_of(read) == expected and caplog.text.count("TMPDIR") == 1


def listed(shard):
    return [Row(number) for number in count_up(shard)]


def indexed(shard):
    return Indexed(listed(shard))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"concurrency": 3}])
def test_order_noise_and_reads_are_as_without_files_over_changes_of_weights(options, tmp_path):
    def run(read):
        read = Logged(read, tmp_path / "read")
        shards = partial(stream_of, read=read, window=8, lanes=4, transform=noisy)
        mixture = ShardedStream.mix([shards([200] * 4), shards([400, 500], first=5)], [1, 1])
        rows = []
        for step, batch in enumerate(islice(loader_of(mixture, 10, **options), 40)):
            mixture.set_weights([step % 3, 1])
            rows += batch
        return rows, sorted(read.calls())

    assert run(listed) == run(indexed)


@pytest.mark.parametrize("make", [list, np.array])
@pytest.mark.parametrize("spills", [False, True])
def test_a_part_can_be_iterated_over(make, spills, written):
    visit = ShardVisit(0, 7, True, None, True)
    part = spill.HeldPart(make(range(1000, 1500)), visit, range(500), 8)
    if spills:
        part.spill(lambda: None)
    assert [row - 1000 for row in part] == visit.rows(range(500), 500) and bool(written) == spills


def test_a_resume_writes_only_what_is_left(written):
    make = partial(stream_of, [200] * 4, listed, window=40)
    whole = simulate(make, 1, 20)
    everything, first = sum(written), simulate(make, 1, 20, 30)
    written.clear()
    assert (
        first.batches[0] + simulate(make, 1, 20, None, first.states).batches[0] == whole.batches[0]
    )
    assert 0 < sum(written) < 0.3 * everything


def test_the_files_have_no_names_and_are_closed_with_the_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(spill._File._sizes)
    next(batches := iter(loader := loader_of(stream_of([200] * 10, listed), 20)))
    handles = set(spill._File._sizes) - before
    assert len(handles) == 10 and not list(tmp_path.iterdir())
    assert pickle.loads(pickle.dumps(loader)).position == 20
    list(batches)
    for handle in handles:
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(handle)
