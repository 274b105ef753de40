"""Weights and lengths may come in any container, and bad ones are named."""

from collections import deque

import numpy as np
import pyarrow
import pytest
import torch

import seekloader
from tests.samplers.natives import loader_around, sources_of

VALUES = [3, 1, 0, 8, 2]


def column(values, form=None):
    import datasets  # not at the top: see LIGHT_TESTS in the Makefile

    return datasets.Dataset.from_dict({"x": values}).with_format(form)["x"]


CONTAINERS = {
    "tuple": tuple,
    "deque": deque,
    "generator": lambda values: (value for value in values),
    "floats": lambda values: [float(value) or -0.0 for value in values],
    "uint8": lambda values: np.array(values, dtype=np.uint8),
    "big-endian": lambda values: np.array(values, dtype=">f4"),
    "objects": lambda values: np.array(values, dtype=object),
    "strided": lambda values: np.repeat(values, 2)[::2],
    "tensor": torch.tensor,
    "bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
    "scalars": lambda values: list(torch.tensor(values)),
    "scalars-with-grad": lambda values: list(torch.tensor(values).float().requires_grad_()),
    "arrow": lambda values: pyarrow.chunked_array([values[:2], values[2:]]),
    "series": lambda values: pyarrow.array(values).to_pandas().set_axis([9, 8, 7, 6, 5]),
    "column": column,
    "column-numpy": lambda values: column(values, "numpy"),
    "column-torch": lambda values: column(values, "torch"),
    "column-nested": lambda values: column([{"y": value} for value in values])["y"],
}
SAMPLERS = {
    "weighted": lambda values: seekloader.WeightedRandomSampler(values, 20, seed=0),
    "mixture": lambda values: seekloader.MixtureSampler(sources_of(*[4] * 5), values, seed=0),
    "length-grouped": lambda values: seekloader.LengthGroupedSampler(values, 4, 2, seed=0),
    "token-budget": lambda values: seekloader.TokenBudgetBatchSampler(values, 8, seed=0),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_order_and_state(container):
    for make in SAMPLERS.values():
        sampler, plain = make(CONTAINERS[container](VALUES)), make(VALUES)
        assert list(sampler) == list(plain)
        assert sampler.state_dict() == plain.state_dict()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2, -1, 3, -2], r"\[2\] is -1.* 1 more"),
        (torch.tensor([1, float("nan"), 1, 1, 1]), r"\[1\] is nan"),
        (np.array([1, 1, 1, 1, np.inf]), r"\[4\] is inf"),
        (column([1, 1, 1, None, 1]), r"\[3\] is None"),
        ([1, "2", 1, 1, 1], r"\[1\] is '2'"),
        ([1, 1, [1, 2], 1, 1], r"\[2\] is \[1, 2\]"),
        (column([[1], [1, 2]]), r"\[0\] is \[1\]"),
        ([0] * 5, "All 5 .* are zero"),
        ([], "is empty"),
        (np.ones((5, 1)), r"shape \(5, 1\)"),
        (torch.tensor(3), r"shape \(\)"),
        ({0: 1, 1: 2}, "must be a sequence of numbers"),
        (5, "must be a sequence of numbers"),
    ],
)
def test_bad_entries_are_named(values, message):
    for make in SAMPLERS.values():
        with pytest.raises((TypeError, ValueError), match=message):
            make(values)


def test_a_length_must_be_whole():
    with pytest.raises(ValueError, match=r"lengths\[1\] is 2.5"):
        seekloader.LengthGroupedSampler([1, 2.5])


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("rows", [4, 21])
def test_a_loader_refuses_a_sampler_that_describes_other_rows(name, rows):
    with pytest.raises(ValueError, match=rf"cover \d+ rows, but the dataset has {rows}"):
        loader_around(SAMPLERS[name](VALUES), rows)
