"""Batches come back from workers as they were made, and stay valid."""

import errno
import gc
import os
import pickle
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

from seekloader import DataLoader
from seekloader.workers import transport
from seekloader.workers.transport import IDLE, LARGE, MAX_LENT, Receiver, Sender
from tests.support.data import Rows
from tests.support.ranks import run_apart

Pair = namedtuple("Pair", "left right")


@dataclass
class Custom:
    values: torch.Tensor
    name: str


class Tagged(torch.Tensor):
    pass


def menagerie(size):
    """Everything that a batch may hold, with tensors of about `size` elements."""
    base = torch.arange(size * 4.0).reshape(4, size)
    tagged = base[1].as_subclass(Tagged)
    tagged.tag = "mine"
    frozen = np.arange(size)
    frozen.flags.writeable = False
    return {
        "dtypes": [
            base.to(dtype)
            for dtype in (torch.bfloat16, torch.bool, torch.uint8, torch.float8_e5m2, torch.cfloat)
        ],
        "views": (base.T, base[:, ::2], base[2, 1:], base[0].expand(3, size), base[1, 1]),
        "conjugate": (base * 1j).conj(),
        "channels last": base.reshape(1, 2, 2, size).to(memory_format=torch.channels_last),
        "empty": [torch.empty(0, 3), np.empty((0, 2)), torch.empty(0, dtype=torch.int8)],
        "grad": [base.clone().requires_grad_(), torch.nn.Parameter(base.clone())],
        "sparse": [base.to_sparse(), base.to_sparse_csr()],
        "subclass": tagged,
        "numpy": [
            *(base.numpy(), base.numpy().T, base.numpy()[:, ::2], frozen, np.float32(2)),
            *(np.array(["a", "bc"]), np.array([{}, 1], dtype=object), np.array(3)),
            np.array(["2020-01-01"], dtype="datetime64[D]"),
        ],
        "containers": OrderedDict(a=Pair(base[0], None), b=Custom(base, "x" * size)),
        "bytes": [b"a" * size, bytearray(size)],
    }


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        for name in ("dtype", "shape", "layout", "requires_grad", "__dict__"):
            assert getattr(found, name) == getattr(expected, name)
        assert found.to_dense().tolist() == expected.to_dense().tolist()
    elif isinstance(expected, np.ndarray):
        assert found.dtype == expected.dtype
        assert found.flags.writeable
        assert np.array_equal(found, expected)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b)
    elif isinstance(expected, Custom):
        assert_same(vars(found), vars(expected))
    else:
        assert found == expected


class Line:
    """A sender and its receiver, in one process."""

    def __init__(self):
        self.sender, self.receiver = Sender(os.dup), Receiver(int)
        self.slabs = set()

    def carry(self, batch):
        encoded = pickle.loads(pickle.dumps(self.sender.encode(batch)))
        self.slabs = (self.slabs | {encoded.slab}) - {None, *encoded.dropped}
        return self.receiver.accept(encoded)


def filled(value, size=LARGE):
    return torch.full((size,), value % 256, dtype=torch.uint8)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("size", [3, 40_000])
def test_a_worker_sends_every_kind_of_value_unchanged(size):
    loader = DataLoader(Rows(3), num_workers=1, collate_fn=lambda _: menagerie(size))
    *_, last = loader
    assert_same(last, menagerie(size))
    assert last["channels last"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:.*(nested|quantized|TypedStorage)")
def test_nested_and_quantized_tensors_arrive():
    rows = [torch.ones(2, 3), torch.zeros(4, 3)]
    quantized = torch.quantize_per_tensor(rows[0], 0.5, 0, torch.qint8)
    nested = [torch.nested.nested_tensor(rows, layout=x) for x in (torch.jagged, torch.strided)]
    *found, last = Line().carry([*nested, quantized]).open()
    for tensor in found:
        assert_same(list(tensor.unbind()), rows)
    assert torch.equal(last.dequantize(), rows[0])


def test_views_share_memory_as_they_did_and_a_row_travels_without_its_table():
    tokens, table = torch.arange(64).reshape(2, 32), torch.zeros(1000, 1000)
    received = Line().carry([tokens[:, :-1], tokens[:, 1:], table[5], table[6].as_subclass(Tagged)])
    assert received.size < 20_000
    inputs, targets, *_ = received.open()
    inputs[0, 1] = -1
    assert targets[0, 0] == -1


def test_a_tensor_inside_an_autograd_graph_is_refused_as_in_torch():
    with pytest.raises(RuntimeError, match="non-leaf"):
        Line().carry(torch.ones(2, requires_grad=True) * 2)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([10, 50_000, LARGE, 3 * LARGE, 9 * LARGE]),
            st.sampled_from(["drop", "discard", "keep", "view", "numpy", "storage", "release"]),
        ),
        max_size=30,
    )
)
def test_whatever_refers_to_a_batch_keeps_it_valid(plan):
    line, kept = Line(), []
    for value, (size, fate) in enumerate(plan):
        received = line.carry([filled(value, size), filled(value, size).numpy()])
        if fate == "release":
            del kept[::2]
        elif fate != "discard":
            tensor, array = received.open()
            ways = {"keep": tensor, "view": tensor[1::2].detach(), "numpy": array[3:]}
            ways["storage"] = tensor.untyped_storage()
            kept += [(value, ways[fate])] if fate in ways else []
    for value, held in kept:
        if isinstance(held, torch.UntypedStorage):
            held = torch.empty(0, dtype=torch.uint8).set_(held)
        assert (held == value).all()


def test_slabs_are_reused_and_bounded_however_many_batches_are_kept():
    line = Line()
    for value in range(10):
        line.carry(filled(value)).open()
    assert len(line.slabs) == 1
    kept = [line.carry(filled(value)).open() for value in range(20)]
    assert len(line.slabs) == MAX_LENT + 1
    assert all((batch == value).all() for value, batch in enumerate(kept))
    assert {batch.data_ptr() % 64 for batch in kept} == {0}
    del kept
    for value in range(IDLE + 32):
        line.carry(filled(value)).open()
    assert len(line.slabs) == 1


def test_batches_of_ever_larger_sizes_do_not_pile_up_slabs():
    line = Line()
    for power in range(25):
        line.carry(filled(0, int(20_000 * 1.3**power))).open()
        assert len(line.slabs) <= MAX_LENT + 1


def test_a_batch_that_a_forked_process_may_be_reading_is_never_overwritten():
    line = Line()
    batch = line.carry(filled(1)).open()
    wait, go = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(wait, 1)
        os._exit(int(batch.numpy().max()))
    del batch
    for _ in range(3):
        line.carry(filled(2)).open()
    os.write(go, b".")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
    os.close(wait)
    os.close(go)


class Blocks(Rows):
    def __getitem__(self, index):
        return {"block": filled(index, LARGE // 2), "index": index}


def check_blocks(batches, count):
    assert [int(i) for batch in batches for i in batch["index"]] == list(range(count))
    assert all((batch["block"] == batch["index"][:, None]).all() for batch in batches)


def test_batches_outlive_their_workers_and_leave_nothing_behind():
    def run():
        gc.collect()  # Garbage from earlier tests holds descriptors too.
        me = psutil.Process()
        before = me.num_fds()
        batches = list(DataLoader(Blocks(120), 4, num_workers=2))
        check_blocks(batches, 120)
        del batches
        gc.collect()
        assert not [part for part in me.memory_maps() if "memfd:seekloader" in part.path]
        assert (me.num_fds(), me.children()) == (before, [])

    run_apart(run)


def test_a_collate_fn_may_keep_what_default_collate_gave_it():
    kept = []

    def collate(rows):
        kept.append(default_collate(rows))
        check_blocks(kept, 4 * len(kept))
        return {**kept[-1], "block": kept[-1]["block"].clone()}

    assert sum(1 for _ in DataLoader(Blocks(48), 4, num_workers=1, collate_fn=collate)) == 12


def test_threads_inside_a_worker_get_memory_of_their_own():
    sender = Sender(os.dup)
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(sender.room, LARGE).result() is None
    assert len(sender.room(LARGE)) == LARGE


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "lack",
    [
        lambda patch: patch.setattr(os, "posix_fallocate", no_space),
        lambda patch: patch.setattr(transport, "_nameless_file", no_space),
        lambda patch: patch.setattr(os, "posix_fallocate", lambda _, a, n: a and no_space()),
        lambda patch: patch.delattr(os, "memfd_create", raising=False),
    ],
    ids=["memory is full", "no file", "memory fills up", "no memfd"],
)
def test_without_shared_memory_batches_still_arrive(monkeypatch, lack):
    lack(monkeypatch)
    check_blocks(list(DataLoader(Blocks(40), 4, num_workers=2)), 40)


def test_dev_shm_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", no_space)
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", no_space)
    with pytest.raises(OSError, match="No space"):
        list(torch.utils.data.DataLoader(Blocks(4), 4, num_workers=1))
    check_blocks(list(DataLoader(Blocks(16), 4, num_workers=1)), 16)
