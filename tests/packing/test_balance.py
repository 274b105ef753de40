"""BalancedPackSampler, against a model in which a rank's time is its packs' attention cost."""

from functools import cache
from itertools import combinations, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from seekloader import BalancedPackSampler, DataLoader, PackedDataset, StateError, Topology
from seekloader.orders.keys import derive_key


@cache
def long_packs(documents):
    lengths = np.random.default_rng(0).lognormal(7, 1.3, documents).astype(int) + 1
    return PackedDataset(range(documents), 32768, lengths=lengths)


def loader_of(packs, ranks=1, rank=0, batch=1, **arguments):
    """It gives the packs' numbers, and reads none."""
    sampler, topology = BalancedPackSampler(packs, **arguments), Topology(rank, ranks)
    return DataLoader(range(len(packs)), batch, sampler=sampler, topology=topology, seed=0)


def slowest(packs, order, ranks):
    """The time of an epoch's whole steps, over that of ranks which never wait."""
    steps = packs.attention_costs()[order][: len(order) // ranks * ranks].reshape(-1, ranks)
    return steps.max(1).sum() / steps.mean(1).sum()


@given(lengths=st.lists(st.integers(0, 30), max_size=25), length=st.integers(1, 20))
def test_a_cost_is_the_sum_of_the_squared_pieces(lengths, length):
    packs = PackedDataset([[5] * size for size in lengths], length)
    # The odd numbers below 2n add up to n squared.
    wanted = [int((2 * row["position_ids"] + 1).sum()) for row in packs]
    assert packs.attention_costs().tolist() == wanted


@pytest.mark.parametrize("documents", [40_000, 100_000, 105_000, 700_000])
def test_the_slowest_of_64_ranks_is_within_5_percent(documents):
    packs = long_packs(documents)
    assert slowest(packs, np.random.default_rng(0).permutation(len(packs)), 64) > 1.7
    sampler = BalancedPackSampler(packs, seed=0)
    for order in (list(sampler), list(sampler)):
        assert sorted(order) == list(range(len(packs)))
        assert max(slowest(packs, order, ranks) for ranks in (2, 7, 8, 24, 32, 48, 64)) < 1.05


def slowest_with_padding(packs, order, ranks, batch=1):
    """Over all steps, the last of which the loader fills with the epoch's first packs."""
    costs = packs.attention_costs()[np.resize(order, len(order) + -len(order) % ranks)]
    rows = costs.reshape(-1, ranks)
    steps = np.add.reduceat(rows, np.arange(0, len(rows), batch))
    return steps.max(1).sum() / steps.mean(1).sum()


@pytest.mark.parametrize("documents", [13_000, 26_000, 33_000])
def test_a_small_dataset_is_as_balanced_as_any_order_could_make_it(documents):
    packs = long_packs(documents)
    sampler, falling = BalancedPackSampler(packs, seed=0), np.sort(packs.attention_costs())[::-1]
    orders = [list(sampler) for _ in range(4)]
    for ranks in (8, 64, 256):
        # In any order, the k-th slowest step takes at least as long as pack k * ranks of these.
        bound = falling[::ranks].sum() * ranks / falling.sum()
        for order in orders:
            assert slowest_with_padding(packs, order, ranks) < max(bound * 1.01, 1.05)
    steps = [{frozenset(order[at : at + 64]) for at in range(0, 960, 64)} for order in orders]
    assert all(len(one - other) >= 3 for one, other in combinations(steps, 2))


def test_batches_of_several_packs_beat_that_bound():
    packs = long_packs(26_000)
    for ranks, arguments, most in ((8, {}, 1.01), (64, {}, 1.03), (256, {"ranks": 256}, 1.15)):
        order = list(BalancedPackSampler(packs, seed=0, **arguments))
        assert all(slowest_with_padding(packs, order, ranks, batch) < most for batch in (2, 4))


def test_it_stays_balanced_on_many_ranks_and_from_any_position():
    packs = long_packs(700_000)
    order = list(BalancedPackSampler(packs, seed=0))
    assert max(slowest(packs, order, ranks) for ranks in (40, 56, 96, 128, 192, 256)) < 1.05
    assert max(slowest(packs, order[start:], 64) for start in (1, 8, 32, 48)) < 1.05


def test_it_stays_balanced_when_each_rank_takes_a_block_of_packs():
    """As under Accelerate."""
    packs = long_packs(700_000)
    costs = packs.attention_costs()[list(BalancedPackSampler(packs, seed=0))]
    for size in (2, 4, 8):
        steps = costs[: len(costs) // (64 * size) * 64 * size].reshape(-1, 64, size).sum(2)
        assert steps.max(1).sum() / steps.mean(1).sum() < 1.05, size


def test_a_resume_on_other_ranks_goes_on_in_the_same_balanced_order():
    packs = long_packs(100_000)
    order = list(BalancedPackSampler(packs, seed=0))
    list(islice(first := loader_of(packs, 64), 5))
    columns = []
    for rank in range(48):
        (resumed := loader_of(packs, 48, rank)).load_state_dict(first.state_dict())
        columns.append([int(batch) for batch in islice(resumed, 100)])
    rest = np.array(columns).T.ravel()
    assert rest.tolist() == order[320:5120]
    assert slowest(packs, rest, 48) < 1.05


def test_it_is_a_good_shuffle():
    packs = long_packs(700_000)
    costs, sampler = packs.attention_costs(), BalancedPackSampler(packs, seed=0)
    orders = np.array([list(sampler) for _ in range(32)])  # An epoch has only 36 groups.
    places = np.argsort(orders)

    def likeness(one, other):
        return abs(np.corrcoef(one.ravel(), other.ravel())[0, 1])

    assert likeness(places[:-1], places[1:]) < 0.1
    assert likeness(places, np.tile(costs, 32)) < 0.1
    assert likeness(places, np.tile(np.arange(len(packs)), 32)) < 0.1
    assert likeness(costs[orders[:, :-1536]], costs[orders[:, 1536:]]) < 0.15
    assert (places[0, orders[1, 1:]] // 64 == places[0, orders[1, :-1]] // 64).mean() < 0.3
    by_rank = costs[orders[:, : len(packs) // 64 * 64]].reshape(-1, 64).mean(0)
    assert by_rank.max() / by_rank.min() < 1.01


@given(*(st.integers(1, most) for most in (80, 50, 20, 9)))
def test_an_epoch_has_each_pack_once(size, window, group, ranks):
    packs = PackedDataset(range(size), 16, lengths=[9 + row % 7 for row in range(size)])
    sampler = BalancedPackSampler(packs, window, group, ranks=ranks, seed=size)
    assert sorted(sampler) == list(range(size))


def test_the_order_is_as_released():
    """Saved positions depend on it: never change this value."""
    packs = PackedDataset(range(20_000), 1024, lengths=(np.arange(20_000) * 7919 % 1009) + 1)
    assert derive_key(list(BalancedPackSampler(packs, 4096, 768, seed=3))) == 11780078406193823894


def test_subsets_and_concatenations_have_their_packs_costs():
    cheap, dear = PackedDataset([[1]] * 16, 4), PackedDataset([[1] * 4] * 4, 4)
    packs = Subset(ConcatDataset([cheap, dear]), [0, 7, 1, 6, 5, 2, -1, 3])
    loader = DataLoader(packs, 2, sampler=BalancedPackSampler(packs, group=2))
    assert sorted(len(batch["cu_seq_lens_q"]) for batch in loader) == [3, 3, 9, 9]
    with pytest.raises(TypeError, match="got a list"):
        BalancedPackSampler(ConcatDataset([cheap, [1]]))
    with pytest.raises(ValueError, match="no packs"):
        BalancedPackSampler(PackedDataset([], 4))


def test_appended_packs_come_once_and_other_packs_are_refused():
    old, new = (PackedDataset(range(n), 16, lengths=[9 + r % 7 for r in range(n)]) for n in (30, 9))
    loader = loader_of(old, group=4)
    seen = [int(batch) for batch in islice(loader, 11)]
    both = loader_of(ConcatDataset([old, new]), group=4)
    both.load_state_dict(loader.state_dict(), appended=True)
    assert sorted(seen + [int(batch) for batch in both]) == list(range(39))
    with pytest.raises(StateError):
        loader_of(PackedDataset(range(30), 16, lengths=[16] * 30), group=4).load_state_dict(
            loader.state_dict()
        )
