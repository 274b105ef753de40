"""Iterable datasets under Trainer."""

from itertools import islice
from unittest import mock

import pytest
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

from tests.integrations.hf_support import Scenarios, launch, shuffled_stream
from tests.integrations.trainer_support import (
    ExampleStream,
    assert_resumes,
    finish,
    make_trainer,
    resume,
    train,
)

on_two, alone = Scenarios(2), Scenarios(1)


class SizedStream(ExampleStream):
    def __len__(self):
        return len(self.examples)


def test_a_stream_is_split_once_and_resumes_in_any_pass(tmp_path):
    common = {"dataset": ExampleStream(40), "max_steps": 8, "accumulation": 2}
    whole = launch(2, lambda: assert_resumes(tmp_path, (1, 3, 4), **common))[0]
    assert sorted(whole.rows[:40]) == sorted(whole.rows[40:80]) == list(range(40))
    assert whole.rows[:40] != whole.rows[40:80]
    other = launch(1, lambda: resume(tmp_path, 4, batch=8, **common))[0]
    assert sorted(other.rows) == sorted(whole.after(4).rows)


@on_two
def test_a_stream_that_only_the_first_rank_has_is_refused_on_both(tmp_path):
    with pytest.raises(RuntimeError, match="Rank 1 has got no batch, while rank 0 has"):
        train(tmp_path, dataset=ExampleStream(0 if dist.get_rank() else 40), max_steps=2)


@on_two
def test_a_stream_that_splits_itself_is_not_split_again(tmp_path):
    class Own(ExampleStream):
        def __iter__(self):
            return islice(super().__iter__(), dist.get_rank(), None, 2)

    with pytest.raises(RuntimeError, match="shard=False"):
        train(tmp_path, dataset=Own(40), max_steps=2)


@on_two
def test_a_stream_that_is_empty_on_all_ranks_ends_the_run(tmp_path):
    assert not train(tmp_path, dataset=ExampleStream(0), max_steps=2).rows


@on_two
def test_a_stream_with_workers(tmp_path):
    common = {"dataset": ExampleStream(32), "max_steps": 8, "dataloader_num_workers": 2}
    assert sorted(assert_resumes(tmp_path, (5,), **common).rows[32:]) == list(range(32))


@on_two
def test_a_shuffled_hugging_face_stream_split_or_not(tmp_path):
    for dataset in (
        shuffled_stream(40),
        split_dataset_by_node(shuffled_stream(40), dist.get_rank(), 2),
    ):
        whole = assert_resumes(tmp_path, (2, 7), dataset=dataset, max_steps=10)
        assert sorted(whole.rows[:40]) == sorted(whole.rows[40:]) == list(range(40))


@on_two
def test_streams_of_unequal_length_end_together(tmp_path):
    common = {"dataset": ExampleStream(12 + 4 * dist.get_rank()), "max_steps": 7}
    common |= {"extra": {"loader_options": {"shard": False}}, "eval_strategy": "epoch"}
    assert assert_resumes(tmp_path, (2, 5), **common).evaluations == [4, 7]
    assert assert_resumes(tmp_path, (4,), dataloader_drop_last=True, **common).evaluations == [
        *(3, 6, 7)
    ]


@on_two
def test_a_stream_with_a_length_runs_by_epochs(tmp_path):
    whole = assert_resumes(tmp_path, (2, 3, 4), dataset=SizedStream(22))
    assert (whole.max_steps, sorted(whole.rows[22:44])) == (9, list(range(22)))


@pytest.mark.parametrize(("ranks", "size", "accumulation"), [(1, 20, 1), (1, 20, 2), (2, 40, 1)])
@pytest.mark.filterwarnings("error::seekloader.DataWarning")
def test_the_short_batches_of_a_sized_streams_workers_are_trained_on(
    tmp_path, ranks, size, accumulation
):
    common = {"dataset": SizedStream(size), "dataloader_num_workers": 2, "num_train_epochs": 2}
    steps = -(-5 // accumulation)
    starts = (steps - 1, steps)
    whole = launch(
        ranks, lambda: assert_resumes(tmp_path, starts, accumulation=accumulation, **common)
    )[0]
    assert sorted(whole.rows[:size]) == sorted(whole.rows[size:]) == list(range(size))
    assert (max(whole.steps), whole.max_steps, whole.epoch) == (2 * steps, 2 * steps, 2)


@pytest.mark.newest  # Trainer 5.3 divides an accumulated loss twice.
@alone
def test_batches_beyond_the_length_are_one_step_with_the_last(tmp_path):
    class Understated(SizedStream):
        def __len__(self):
            return 4

    def weights(dataset, **arguments):
        trainer = make_trainer(tmp_path, dataset=dataset, num_train_epochs=1, **arguments)
        trainer.model.layers[1].p = 0.0
        return finish(trainer).weights

    plain = {"optim": "sgd", "max_grad_norm": 0, "save_strategy": "no"}
    assert weights(Understated(12), **plain) == weights(SizedStream(12), accumulation=3, **plain)
    with pytest.raises(ValueError, match="Correct the __len__"):
        weights(Understated(100))


@alone
def test_a_released_checkpoint_from_before_unread_batches_goes_on_with_them(tmp_path):
    common = {"dataset": SizedStream(20), "dataloader_num_workers": 2, "num_train_epochs": 2}
    with mock.patch("seekloader.integrations.transformers.trainer.beyond_length", lambda *_: []):
        before = train(tmp_path, **common).rows[:18]
    rows = before + resume(tmp_path, 5, **common).rows
    assert sorted(rows[:20]) == sorted(rows[20:]) == list(range(20))


def by_step(result):
    return {step: sorted(pairs) for step, pairs in result.steps.items()}


SPLITS = [(2, 2), (1, 4), (4, 1)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_resumes_on_another_split_of_the_global_batch(workers, tmp_path):
    common = {"dataset": ExampleStream(32), "max_steps": 8, "dataloader_num_workers": workers}

    def check(batch, accumulation, others):
        whole = by_step(train(tmp_path, batch=batch, accumulation=accumulation, **common))
        for size, count in others:
            rest = resume(tmp_path, 1, batch=size, accumulation=count, **common)
            # The saved epoch has the same steps, augmentation included, and the next is whole.
            assert [by_step(rest)[step] for step in (2, 3, 4)] == [whole[s] for s in (2, 3, 4)]
            assert sorted(rest.after(4).rows) == list(range(32))
        return whole

    whole = launch(2, check, 2, 2, [(1, 4), (4, 1)])[0]
    rest = launch(1, lambda: resume(tmp_path, 2, batch=1, accumulation=8, **common))[0]
    assert [by_step(rest)[step] for step in (3, 4)] == [whole[3], whole[4]]


@on_two
def test_a_hugging_face_stream_changes_its_split_twice_in_one_epoch(tmp_path):
    common = {"dataset": shuffled_stream(42), "max_steps": 8}
    whole = by_step(train(tmp_path, batch=4, **common))
    halves = resume(tmp_path, 1, batch=2, accumulation=2, save_strategy="steps", **common)
    assert {step: set(by_step(halves)[step]) for step in range(2, 7)} == {
        step: set(whole[step]) for step in range(2, 7)
    }
    for batch, accumulation in SPLITS:
        rest = resume(tmp_path / "resumed", 3, batch=batch, accumulation=accumulation, **common)
        assert [set(by_step(rest)[step]) for step in (4, 5, 6)] == [
            set(whole[s]) for s in (4, 5, 6)
        ]


@alone
def test_another_split_keeps_the_batch_size_and_repeats_nothing_at_the_end(tmp_path):
    common = {"dataset": SizedStream(13), "num_train_epochs": 2}
    whole = train(tmp_path, batch=4, **common)
    trainer, sizes = make_trainer(tmp_path / "rest", batch=2, accumulation=2, **common), []
    trainer.model.register_forward_hook(lambda *call: sizes.append(len(call[-1]["logits"])))
    assert finish(trainer, f"{tmp_path}/checkpoint-2").rows == whole.after(2).rows
    assert sizes == [2, 2, 1, *[2] * 6, 1]
    for batch in (3, 5, 1):  # Another global batch.
        assert resume(tmp_path, 2, batch=batch, **common).rows == whole.after(2).rows


@pytest.mark.parametrize(("ranks", "shard"), [(1, True), (2, False)])
def test_another_split_repeats_no_row_of_a_workers_short_batch(ranks, shard, tmp_path):
    def check():
        # Each worker ends with a batch that has fewer rows than today's step has batches.
        size = 10 if shard else 10 + 4 * dist.get_rank()
        common = {"dataset": ExampleStream(size), "dataloader_num_workers": 2}
        common["extra"] = {"loader_options": {"shard": shard}}
        whole = train(tmp_path, batch=4, max_steps=4, **common)
        rest = resume(tmp_path, 2, batch=1, accumulation=4, max_steps=3, **common)
        assert sorted(rest.rows) == sorted(whole.after(2).rows)

    launch(ranks, check)


@alone
@pytest.mark.filterwarnings("error::seekloader.DataWarning")
def test_rows_that_todays_batch_size_drops_are_no_fault_of_the_stream(tmp_path):
    common = {"dataset": SizedStream(9), "num_train_epochs": 2, "dataloader_drop_last": True}
    whole = train(tmp_path, batch=1, accumulation=4, **common)
    assert resume(tmp_path, 1, batch=4, **common).rows == whole.rows[4:8] + whole.rows[9:17]


@alone
def test_a_short_last_batch_adds_no_step_on_another_split(tmp_path):
    common = {"dataset": SizedStream(8), "num_train_epochs": 2}
    whole = train(tmp_path, batch=3, accumulation=2, **common).after(1)
    rest = resume(tmp_path, 1, batch=2, accumulation=3, **common)
    assert (rest.rows, rest.steps.keys()) == (whole.rows, whole.steps.keys())
