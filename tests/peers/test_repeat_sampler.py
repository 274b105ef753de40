"""TRL's RepeatSampler owns a generator of torch's."""

from trl.trainer.utils import RepeatSampler

from seekloader import DataLoader
from tests.support.data import Rows, flat, take, through_json
from tests.support.ranks import run_ranks

EPOCHS = 3


def sampler():
    return RepeatSampler(range(8), mini_repeat_count=2, batch_size=2, repeat_count=1, seed=5)


def train_and_resume(rank):
    loader, seen, states = DataLoader(Rows(8), 2, sampler=sampler(), shard=True), [], []
    for _ in range(EPOCHS):
        loader.verify()
        assert len(loader) == 4
        for batch in loader:
            seen.append(batch.tolist())
            states.append(through_json(loader.state_dict()))
    for done, state in enumerate(states, 1):
        resumed = DataLoader(Rows(8), 2, sampler=sampler())
        resumed.load_state_dict(state)
        resumed.verify()
        assert flat(take(resumed) for _ in range(resumed.epoch, EPOCHS)) == seen[done:]
    return seen


def test_two_ranks_have_the_order_of_one_and_resume_in_any_epoch():
    alone = sampler()
    order = flat(list(alone) for _ in range(EPOCHS))
    steps = zip(*run_ranks(2, train_and_resume), strict=True)
    assert flat(map(flat, steps)) == order
