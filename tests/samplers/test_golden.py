"""Orders and states as they were released. Checkpoints depend on them: never regenerate these."""

import json
from pathlib import Path

import numpy as np
import pytest

from seekloader import MixtureSampler, TokenBudgetBatchSampler
from seekloader.orders.keys import derive_key
from seekloader.state.format import decode
from tests.samplers.natives import NATIVES, loader_around, sources_of
from tests.support.data import take

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def many_sources(size, seed=3):
    """Enough uneven sources for every rule that shapes the tree, and a repaid debt."""
    weights = [(n * 37 % 11 + 1) / 10 ** (n % 4) for n in range(40)]
    sampler = MixtureSampler(sources_of(*[500] * 40), weights, size, seed=seed)
    for turn in range(1, 9):
        sampler.set_epoch(turn)
        sampler.set_weights(weights[turn:] + weights[:turn])
    return sampler


def wide_lengths(size, seed=3):
    return TokenBudgetBatchSampler((np.arange(size) * 7919 % 283) ** 2, 200_000, seed=seed)


def pin(small, large):
    """Two epochs of each: spelled out, and as a hash."""
    return [list(small), list(small), derive_key(json.dumps([list(large), list(large)]))]


ORDERS = {**NATIVES, "mixture-many": many_sources, "token-budget-wide": wide_lengths}


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_is_as_released(name):
    assert pin(ORDERS[name](12, seed=3), ORDERS[name](20011, seed=3)) == GOLDEN["orders"][name]


@pytest.mark.parametrize("name", NATIVES)
def test_a_released_state_goes_on_in_the_same_order(name):
    golden = GOLDEN["states"][name]
    loader = loader_around(NATIVES[name](50), 50)
    loader.load_state_dict(golden["state"])
    assert decode(loader.state_dict())[:4] == decode(golden["state"])[:4]
    assert loader.indices_at(1) == golden["step 1"]
    assert take(loader) == golden["rest"]
