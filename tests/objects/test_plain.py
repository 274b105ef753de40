"""Other people's states survive JSON."""

from collections import deque

import numpy as np
import pytest
import torch

from seekloader import StateError
from seekloader.objects.plain import from_plain, to_plain
from tests.support.data import through_json


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None, True, "x", float("inf"), 2**100], "$": (1, (2,))},
        {1: b"\x00\xff", (2, 3): {4}, "set": frozenset([5])},
        deque([1, 2], maxlen=3),
        np.arange(6, dtype=np.uint16).reshape(2, 3).T.copy(),
        np.float32(1.5),
        np.array(7),
        torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
        torch.tensor(True),
        torch.empty(0, 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value):
    assert repr(from_plain(through_json(to_plain(value)))) == repr(value)


def test_other_values_are_refused_by_name():
    with pytest.raises(TypeError, match="returned a Generator"):
        to_plain({"generator": torch.Generator()})


@pytest.mark.parametrize("tagged", [["bytes", "!"], ["tensor", "nn", [1], ""], ["what", []], 3])
def test_damage_is_a_state_error(tagged):
    with pytest.raises(StateError, match="damaged"):
        from_plain({"$": tagged})
