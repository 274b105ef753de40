"""A lane that shares its shard runs none of our code for the rows of other lanes."""

import math
import time
from functools import partial
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import ShardedStream, StateError
from seekloader.sharded import parts
from seekloader.sharded.slots import Part, ShardVisit
from tests.sharded.test_sharded_scale import costs
from tests.support.shards import count_up, flat, loader_of, simulate, stream_of

READS = {"iterator": lambda shard: iter(range(10**9)), "sequence": lambda shard: range(10**9)}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("shards", [8, 64])
@pytest.mark.parametrize("kind", ["finite", "endless", "mixture"])
def test_from_64_to_4096_ranks_the_lines_of_a_step_do_not_double(read, shards, kind, monkeypatch):
    def make(ranks):
        stream = ShardedStream(range(shards), READS[read], endless=kind == "endless", window=128)
        return ShardedStream.mix([stream, stream], [1, 2]) if kind == "mixture" else stream

    monkeypatch.setattr(parts, "_SLICE", math.inf)
    few, many = (costs(make, ranks, monkeypatch)["lines"] for ranks in (64, 4096))
    assert many <= 1.5 * few


@settings(max_examples=60)
@given(st.data(), st.sampled_from([1, 3, 50, 5000]), st.integers(2, 40), st.booleans())
def test_a_part_has_its_rows_in_the_order_of_the_whole_shard(data, each, period, shuffle):
    stride = data.draw(st.integers(1, 2 * period).filter(lambda n: math.gcd(n, period) == 1))
    first = data.draw(st.integers(0, period - 1))
    part = Part(first, data.draw(st.integers(first + 1, period)), period, stride)
    start = each * data.draw(st.integers(0, 3))
    stop = start + data.draw(st.integers(0, 3 * each))
    whole = ShardVisit(0, 7, shuffle, None, True)
    rows = flat(whole.window(at, min(each, stop - at)) for at in range(start, stop, each))
    own = [row for row in rows if part.start <= row * stride % period < part.stop]
    assert whole._replace(part=part).window(start, stop - start, each) == own
    found = parts.PartRows(iter(range(stop)), part, each)
    assert [row for row in found.own if row is not parts.PASSING and row >= start] == sorted(own)
    assert found.count == stop and found.digest is not None


def test_slow_rows_of_other_lanes_each_show_a_sign_of_life():
    found = parts.PartRows(map(time.sleep, [2 * parts._SLICE] * 9), Part(8, 9, 9, 1), 0)
    assert list(found.own) == [parts.PASSING] * 8 + [None]


def test_the_first_batch_does_not_wait_for_a_whole_window_of_a_lanes_own_rows():
    rows = iter(range(10**9))
    next(iter(loader_of(ShardedStream([0], lambda _: rows, endless=True), 8, 0, 64)))
    assert next(rows) <= 64 * 130


def test_an_error_in_another_lanes_row_is_counted_among_all_rows():
    def read(shard):
        yield from range(75)
        raise OSError("bad block")

    with pytest.raises(OSError, match="after 75 samples"):
        next(iter(loader_of(ShardedStream([0], read, endless=True), 1, 0, 50)))


def test_an_iterator_that_begins_again_is_read_once():
    class Again:
        def __init__(self, shard):
            self.rows = count_up(shard)

        def __iter__(self):
            return self

        def __next__(self):
            for row in self.rows:
                return row
            self.__init__((0, 5))
            raise StopIteration

    assert sorted(flat(islice(loader_of(stream_of([5], Again, lanes=2)), 9))) == [*range(5)]


@pytest.mark.parametrize("size", [15, 40])
def test_a_shared_shard_that_has_shrunk_or_grown_is_refused(size):
    make = partial(ShardedStream, [0], lanes=3, window=8)
    first = simulate(partial(make, lambda _: iter(range(20))), 1, 3, 2)
    with pytest.raises(StateError, match="does not give the samples"):
        simulate(partial(make, lambda _: iter(range(size))), 1, 3, 1, first.states)
