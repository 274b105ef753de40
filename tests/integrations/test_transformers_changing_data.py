"""Sharded streams on other ranks, appended rows and excluded rows, under Trainer."""

import pytest
from transformers import TrainerCallback

from seekloader import ShardedStream, StateError
from tests.integrations.hf_support import Scenarios, launch
from tests.integrations.trainer_support import Examples, assert_resumes, resume, train

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

alone = Scenarios(1)


def read(shard):
    return range(6 * shard, 6 * shard + 6)


def test_a_sharded_stream_resumes_on_other_ranks(tmp_path):
    def run(world_size, step=None, accumulation=1):
        stream = ShardedStream(range(12), read, transform=Examples(72).__getitem__, lanes=6)
        sizes = {"batch": 6 // world_size // accumulation, "accumulation": accumulation}
        arguments = {"dataset": stream, "max_steps": 18, **sizes}
        found = (
            train(tmp_path, **arguments) if step is None else resume(tmp_path, step, **arguments)
        )
        return {step: sorted(row for row, _ in pairs) for step, pairs in found.steps.items()}

    whole = launch(2, run, 2)[0]
    assert sorted(row for step in range(1, 13) for row in whole[step]) == list(range(72))
    for world_size, step, accumulation in ((3, 5, 1), (1, 12, 1), (1, 14, 2)):
        rest = launch(world_size, run, world_size, step, accumulation)[0]
        assert rest == {later: rows for later, rows in whole.items() if later > step}


@alone
def test_a_run_goes_on_over_appended_rows(tmp_path):
    whole = train(tmp_path, num_train_epochs=2)
    longer = {"dataset": Examples(34), "num_train_epochs": 2}
    with pytest.raises(StateError, match=r"appended=True"):
        resume(tmp_path, 2, **longer)
    for step, rows in ((2, 34), (6, 24)):
        rest = resume(tmp_path, step, extra={"loader_options": {"appended": True}}, **longer)
        trained = whole.rows[: 4 * step] + rest.rows
        assert sorted(trained[:rows]) == list(range(rows))
        assert sorted(trained[rows:]) == list(range(34))
        assert (max(rest.steps), rest.epoch) == (rest.max_steps, 2)


class Excluding(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **_):
        if state.global_step == 2:
            train_dataloader.exclude(range(10))


@pytest.mark.parametrize("goal", [{}, {"accumulation": 2}, {"max_steps": 17}], ids=str)
@alone
def test_a_callback_may_exclude_rows(tmp_path, goal):
    arguments = {"callbacks": [Excluding()], **goal}
    whole = assert_resumes(tmp_path, [1, 2, 3, 4, 6], **arguments)
    before = 8 * goal.get("accumulation", 1)
    first = len({*whole.rows[:before], *range(10, 24)})
    assert sorted(whole.rows[:first]) == sorted({*whole.rows[:before], *range(10, 24)})
    assert sorted(whole.rows[first : first + 14]) == list(range(10, 24))
    assert min(whole.rows[before:]) == 10
    if "max_steps" in goal:
        assert max(whole.steps) == 17
    else:
        assert len(whole.rows) == first + 2 * 14


@alone
def test_the_batch_size_cannot_change_once_the_steps_are_planned(tmp_path):
    class Resizing(TrainerCallback):
        def on_epoch_end(self, args, state, control, train_dataloader, **_):
            train_dataloader.batch_size = 2

    with pytest.raises(RuntimeError, match="counted this run's steps"):
        train(tmp_path, callbacks=[Resizing()])
