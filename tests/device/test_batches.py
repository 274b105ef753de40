"""What `device=` moves and what it leaves, on the real "meta" and "cpu" devices."""

import copy
import pickle
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

from seekloader import DataLoader
from seekloader.loader.from_torch import arguments_of
from tests.support.data import Rows, take


class Mail(NamedTuple):
    x: torch.Tensor
    to: str = "you"


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    count: int = field(init=False, default=1)


class Plain:
    def __init__(self, x):
        self.x = x


class Pair(tuple):
    def __new__(cls, first, second):
        pair = super().__new__(cls, (first, second))
        pair.second = second
        return pair


class InPlace:
    def __init__(self, x):
        self.parts, self.lengths = {"x": x}, torch.tensor([3])

    def to(self, device):
        self.parts["x"] = self.parts["x"].to(device)


class Attributes(dict):
    def __init__(self, **parts):
        super().__init__(parts)
        self.__dict__ = self


def moved(batch, device="meta"):
    return next(iter(DataLoader([batch], None, collate_fn=lambda row: row, device=device)))


CASES = {
    "dict": (lambda x: {"x": x, "to": len}, lambda b: b["x"]),
    "ordered": (lambda x: OrderedDict(x=x), lambda b: b["x"]),
    "default": (lambda x: defaultdict(list, x=x), lambda b: b["x"]),
    "user": (lambda x: UserDict(x=x), lambda b: b["x"]),
    "proxy": (lambda x: MappingProxyType({"x": x}), lambda b: b["x"]),
    "attributes": (lambda x: Attributes(x=x), lambda b: b.x),
    "tuple": (lambda x: (1, x), lambda b: b[1]),
    "deque": (lambda x: deque([x, None]), lambda b: b[0]),
    "named": (Mail, lambda b: b.x),
    "dataclass": (lambda x: Frozen([x]), lambda b: b.x[0]),
    "namespace": (lambda x: SimpleNamespace(x={"y": x}), lambda b: b.x["y"]),
    "plain": (Plain, lambda b: b.x),
    "plain with lists": (lambda x: Plain({"a": [None, x]}), lambda b: b.x["a"][1]),
    "own tuple": (lambda x: Pair(1, x), lambda b: b[1]),
    "own tuple's attribute": (lambda x: Pair(1, x), lambda b: b.second),
    "in place": (InPlace, lambda b: b.parts["x"]),
    "packed": (lambda x: pack_sequence([x]), lambda b: b.data),
    "sparse": (lambda x: [x.to_sparse()], lambda b: b[0]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_batch_is_moved_whole_and_the_datasets_own_stays(case):
    make, tensor_of = CASES[case]
    original = make(torch.ones(3))
    for batch in (moved(original), moved({"deep": [original]})["deep"][0]):
        assert type(batch) is type(original)
        assert tensor_of(batch).is_meta
        assert tensor_of(original).is_cpu


def test_what_is_no_tensor_stays_the_same_object():
    far = Plain(Plain(torch.ones(1)))  # as a reference to a tokenizer or a dataset would be
    others = ["a", b"b", np.ones(2), range(3), [1, 2], {"a": (1,)}, far, torch, Plain, len, {3}]
    others.append(data.TensorDataset(torch.ones(1)))
    batch = moved([torch.ones(1), *others])
    assert all(now is before for now, before in zip(batch[1:], others, strict=True))


def test_an_objects_own_to_decides_what_moves():
    assert moved(InPlace(torch.ones(1))).lengths.is_cpu
    assert moved(pack_sequence([torch.ones(2)])).batch_sizes.is_cpu


def test_a_batch_that_refers_to_itself():
    batch = Plain(torch.ones(1))
    batch.whole = [batch]
    assert moved(batch).x.is_meta


def test_the_cpu_changes_nothing():
    batch = {"x": [torch.ones(1)]}
    assert moved(batch, "cpu") is batch


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", "gpu", "hpu", 99, 1.5, True, ""])
def test_a_device_that_is_not_there_is_refused_at_once(device):
    with pytest.raises(ValueError, match=r"device=.*(not available|cannot be used)"):
        DataLoader(Rows(4), device=device)


def test_it_is_assigned_copied_and_rebuilt_with_the_loader():
    loader = DataLoader(Rows(4), 2)
    loader.device = "meta"
    with pytest.raises(ValueError, match="cuda:99"):
        loader.device = "cuda:99"
    others = [copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    others += [DataLoader(**arguments_of(loader, DataLoader))]
    others += [DataLoader.from_torch(data.DataLoader(Rows(4)), device="meta")]
    for batches in (loader.preview(), loader, *others):
        assert all(batch.is_meta for batch in batches)


def test_a_subclass_may_have_its_own_use_for_the_word():
    class Own(DataLoader):
        def __init__(self, dataset):
            self.device = "before"
            super().__init__(dataset, 2)
            assert self.device == "before"
            self.device = "microphone"

    assert take(Own(Rows(4))) == [[0, 1], [2, 3]]
