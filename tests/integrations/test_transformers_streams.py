"""Iterable datasets under Trainer."""

import pytest
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

from tests.integrations.hf_support import Scenarios, launch, shuffled_stream
from tests.integrations.trainer_support import ExampleStream, assert_resumes, resume, train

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


@alone
def test_batches_beyond_the_length_are_not_dropped_in_silence(tmp_path):
    common = {"dataset": SizedStream(20), "dataloader_num_workers": 2, "num_train_epochs": 2}
    with pytest.warns(UserWarning, match="had more, which go unread"):
        whole = train(tmp_path, **common)
        assert resume(tmp_path, 3, **common) == whole.after(3)
