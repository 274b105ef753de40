"""Orders, noise and states of sharded streams, which no later release may change."""

import json
from pathlib import Path

import pytest

from seekloader import ShardedStream
from tests.support.shards import count_up, noisy, simulate, stream_of

GOLDEN = Path(__file__).with_name("golden.json")
FORMAT_3 = Path(__file__).with_name("golden_format_3.json")
SIZES = [9, 0, 14, 5, 11, 7]


def mixture():
    streams = [stream_of(SIZES, window=4), stream_of([6, 3], first=10)]
    return ShardedStream.mix(streams, [3, 1])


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
    if name != "mixture":  # That run had fewer lanes, and left it to chance which gave a source.
        assert plain(simulate(CASES[name], 2, 3, 5, seed=7).batches) == golden["first"]
    assert plain(simulate(CASES[name], 3, 2, 5, golden["states"]).batches) == golden["rest"]


def listed(shard):
    return [*count_up(shard)]


def one_file_mixture(**options):
    streams = [stream_of([9] * 12, **options), stream_of([20], first=20)]
    return ShardedStream.mix(streams, [1, 1])


RELEASED = {
    "many shards": lambda: stream_of([5] * 14),
    "long shards": lambda: stream_of([1500] * 3, lanes=12, endless=True),
    "one file": lambda: stream_of([70], transform=noisy),
    "more lanes than shards": lambda: stream_of([30, 25], lanes=4, window=8),
    "shards left over": lambda: stream_of([6] * 5, lanes=4, endless=True),
    "lists": lambda: stream_of([20, 9, 31, 12], listed, window=4),
    "one file in a mixture": one_file_mixture,
    "mixture of many lanes": lambda: one_file_mixture(lanes=42),
}
"""Runs that began under the release of format 3, and that would be laid out otherwise today."""


def go_on(make, states):
    """Through a second save, and into the next epoch."""
    second = simulate(make, 3, 2, 3, states)
    third = simulate(make, 2, 4, 6, second.states)
    fourth = simulate(make, 1, 5, 4, third.states)
    return plain([job.batches for job in (second, third, fourth)])


def record_released(make):
    states = plain(simulate(make, 2, 3, 3, seed=7).states)
    return {"states": states, "rest": go_on(make, states)}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_run_keeps_its_lanes_windows_and_order(name):
    golden = json.loads(FORMAT_3.read_text())[name]
    assert go_on(RELEASED[name], golden["states"]) == golden["rest"]
