"""After an epoch that is left early, a mixture's sources go on from where they were left."""

from itertools import islice

import pytest
from torch.utils import data

from seekloader import DataLoader, MixtureSampler, StateError, Topology
from seekloader.state.format import decode
from seekloader.state.lookup import rebuild_order
from tests.samplers.natives import sources_of
from tests.support.data import flat, global_steps, take, through_json
from tests.support.states import fields, forged

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

EPOCHS, STEPS, BATCH = 5, 4, 10


def build(batch_size=BATCH, loader=DataLoader, **keywords):
    dataset = sources_of(100, 100)
    sampler = MixtureSampler(dataset, [1, 1], seed=3)
    return loader(dataset, batch_size, sampler=sampler, **keywords)


def endless(count):
    return list(MixtureSampler(sources_of(100, 100), [1, 1], count, seed=3))


def counted(loader, first):
    return range(first, EPOCHS)


def named(loader, first):
    for epoch in range(first, EPOCHS):
        loader.sampler.set_epoch(epoch)
        yield epoch


LOOPS = [counted, named, lambda loader, first: loader.epochs(EPOCHS)]


def train(loader, loop, steps=0):
    for _ in loop(loader, steps // STEPS):
        for batch in islice(loader, STEPS - steps % STEPS):
            steps += 1
            yield batch.tolist(), loader.state_dict()


@pytest.mark.parametrize("loop", LOOPS)
def test_every_row_comes_once_and_any_state_resumes(loop):
    unbroken = list(train(loader := build(), loop))
    batches = [rows for rows, _ in unbroken]
    assert sorted(flat(batches)) == list(range(200)) and flat(batches) == endless(200)
    assert [loader.indices_at(step) for step in range(len(batches))] == batches
    assert loader.sampler.consumed == [100, 100]
    order = rebuild_order(decode(unbroken[-1][1]))
    assert order.turn_at(EPOCHS - 1, 0) == 160
    for steps, (_, state) in enumerate(unbroken, 1):
        # A pass of one batch is a look, and a plain pass goes on from a state that is in mid-epoch.
        if steps % STEPS == STEPS - 1 or (loop is not named and not steps % STEPS):
            continue
        resumed = build()
        resumed.load_state_dict(through_json(state))
        assert [rows for rows, _ in train(resumed, loop, steps)] == batches[steps:]


@pytest.mark.parametrize("keywords", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_state_saved_after_the_break(keywords):
    loader, rows = build(**keywords), endless(400)
    for epoch in loader.epochs(3):
        take(loader, STEPS)
        resumed = build(8)
        resumed.load_state_dict(through_json(loader.state_dict()))
        assert flat(take(resumed)) == rows[40 * epoch + 40 :][:200]
    assert flat(take(loader.preview())) == list(loader.sampler) == rows[120:320]
    assert flat(take(loader)) == rows[120:320]


def test_a_run_that_was_stopped_and_goes_on_keeps_its_epochs_whole():
    loader, resumed, rows = build(), build(), endless(400)
    take(loader, 3)
    resumed.load_state_dict(loader.state_dict())
    assert list(loader.sampler) == flat(take(loader.preview())) == rows[30:230]
    assert flat(take(resumed) + take(resumed)) == rows[30:]


@pytest.mark.parametrize("steps", [STEPS, 20])
@pytest.mark.parametrize("look", [1, 2, 3])
def test_looks_move_no_source(look, steps):
    loader, seen = build(), []
    take(loader, look), take(loader, look), take(loader)
    for _ in loader.epochs(3):
        take(loader, look)
        seen += take(loader, steps)
        take(loader, look)
    assert flat(seen) == endless(3 * steps * BATCH)


def test_in_torchs_loader_too():
    loader = build(loader=data.DataLoader)
    assert flat(flat(take(loader, STEPS) for _ in range(EPOCHS))) == endless(200)


def test_ranks_agree_and_weights_change_at_the_next_batch():
    ranks = [build(5, topology=Topology(rank, 2)) for rank in range(2)]
    seen = global_steps(ranks, 4) + global_steps(ranks, 4)
    for loader in ranks:
        loader.sampler.set_weights([0, 1])
    later = flat(global_steps(ranks, 3) + global_steps(ranks, 3))
    assert sorted(row for row in flat(seen) + later if row >= 100) == list(range(100, 200))
    assert ranks[0].state_dict() == ranks[1].state_dict()


def test_a_rank_that_has_no_part_in_the_last_step_has_not_left_the_epoch():
    ranks = [build(33, topology=Topology(rank, 3), tail="exact") for rank in range(3)]
    for loader, steps in zip(ranks, (3, 3, 2), strict=True):
        take(loader, steps)
        loader.set_epoch(1)
    assert flat(global_steps(ranks)) == endless(400)[200:]


def test_steps_whose_epoch_has_since_opened_elsewhere_are_not_misreported():
    loader = build()
    take(loader), take(loader)
    loader.set_epoch(0)
    take(loader, 2)
    loader.seek(0)
    first, second = take(loader, 2), take(loader, 2)
    assert flat(first + second) == endless(40)
    assert loader.indices_at(45) == second[1]
    with pytest.raises(ValueError, match="older than the oldest record"):
        loader.indices_at(30)


def test_the_state_stays_small_and_a_damaged_one_is_refused():
    loader = build()
    assert flat(flat(take(loader, 2) for _ in range(150))) == endless(3000)
    extra = fields(state := loader.state_dict())["extra"]
    assert len(extra["openings"]) < 70
    for openings in ([[0, 5]], [[2, 5], [1, 9]], [[1, -1]], 3):
        with pytest.raises(StateError, match="damaged"):
            build().load_state_dict(forged(state, extra=extra | {"openings": openings}))


def test_weights_that_are_set_before_a_load_hold():
    loader, resumed = build(), build()
    take(loader, 3)
    resumed.sampler.set_weights([0, 1])
    resumed.load_state_dict(loader.state_dict())
    take(resumed, 2)
    for _ in resumed.epochs(1):
        assert min(flat(take(resumed))) >= 100


def test_a_script_that_sets_its_first_weights_again_goes_on_in_its_latest():
    def start(weights):
        (loader := build()).sampler.set_weights(weights)
        return loader

    for weights in ([3, 1], [1, 1]):
        take(batches := iter(loader := start(weights)), 3)
        loader.sampler.set_weights([0, 1])
        resumed = start(weights)
        if weights == [1, 1]:  # It may as well be meant to bring the constructor's weights back.
            with pytest.raises(StateError, match="after load_state_dict"):
                resumed.load_state_dict(loader.state_dict())
        else:
            resumed.load_state_dict(loader.state_dict())
            assert take(resumed) == take(batches)


@pytest.mark.parametrize("keywords", [{}, {"batch_size": 30, "drop_last": True}])
def test_rows_that_are_open_when_an_epoch_is_left_come_first_and_then_the_next(keywords):
    loader, resumed = build(auto_commit=False), build(**keywords)
    take(loader, STEPS)
    loader.commit(), loader.commit()
    loader.set_epoch(1)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert resumed.sampler.consumed == [20, 20]
    assert flat(take(resumed) + take(resumed))[:150] == endless(170)[20:]


class Wrapper:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return iter(self.sampler)


def wrapped():
    inner = build()
    return DataLoader(inner.dataset, BATCH, sampler=Wrapper(inner.sampler))


@pytest.mark.parametrize("loop", [counted, LOOPS[2]])
def test_inside_a_wrapper_it_raises_before_it_skips_rows(loop):
    loader, seen = wrapped(), []
    with pytest.raises(RuntimeError, match=r"Epoch 0 was left early.*Wrapper.*seek\(1\)"):
        seen.extend(rows for rows, _ in train(loader, loop))
    assert flat(seen) == endless(40)
    loader.seek(1)
    assert flat(take(loader)) == endless(400)[200:]


def test_looks_whole_epochs_and_a_last_break_are_no_such_gap():
    loader, seen = wrapped(), []
    take(loader, 3)
    for epoch in loader.epochs(3):
        take(loader, 1)
        seen += take(loader, STEPS if epoch == 2 else None)
    assert flat(seen) == endless(440)
    inner = build()
    loader = DataLoader(inner.dataset, batch_sampler=data.BatchSampler(inner.sampler, BATCH, False))
    assert flat(take(loader, STEPS) + take(loader, STEPS)) == endless(80)
