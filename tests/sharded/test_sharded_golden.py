"""Orders, noise and states of sharded streams, which no later release may change."""

import json
from pathlib import Path

import pytest

from seekloader import ShardedStream
from tests.support.shards import noisy, simulate, stream_of

GOLDEN = Path(__file__).with_name("golden.json")
SIZES = [9, 0, 14, 5, 11, 7]


def mixture():
    return ShardedStream.mix([stream_of(SIZES, window=4), stream_of([6, 3], first=10)], [3, 1])


CASES = {
    "finite": lambda: stream_of(SIZES, window=4, lanes=4),
    "unshuffled": lambda: stream_of(SIZES, shuffle=False, lanes=3, endless=True),
    "noise": lambda: stream_of([3, 4], transform=noisy, endless=True),
    "many": lambda: ShardedStream([f"a/{n}.tar" for n in range(5000)], lambda s: [s], lanes=2),
    "mixture": mixture,
    "shared tail": lambda: stream_of([0] * 94 + [4, 50], window=4, lanes=2),
}


def plain(value):
    return json.loads(json.dumps(value))


def record(make):
    first = simulate(make, 2, 3, 5, seed=7)
    rest = simulate(make, 3, 2, 5, first.states, seed=7)
    return plain({"first": first.batches, "states": first.states, "rest": rest.batches})


@pytest.mark.parametrize("name", CASES)
def test_the_order_is_unchanged_and_the_saved_states_go_on_in_it(name):
    golden = json.loads(GOLDEN.read_text())[name]
    assert plain(simulate(CASES[name], 2, 3, 5, seed=7).batches) == golden["first"]
    assert plain(simulate(CASES[name], 3, 2, 5, golden["states"]).batches) == golden["rest"]
