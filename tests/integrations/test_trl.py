"""TRL's trainers with the mixin, on tiny random models."""

import warnings
from typing import NamedTuple
from unittest import mock

import datasets
import pytest
import torch.distributed as dist
import transformers
import trl
from accelerate.utils import gather_object
from datasets.distributed import split_dataset_by_node
from trl.trainer.utils import RepeatSampler

from seekloader import DataWarning, ShardedStream, StateError
from seekloader.integrations.transformers import Trainer, TrainerMixin
from tests.integrations.hf_support import Scenarios, launch
from tests.integrations.old_versions import allow_replays_of_old_datasets
from tests.integrations.trainer_support import (
    finish,
    make_trainer,
    resume,
    tokenizer,
    training_arguments,
)
from tests.support.data import flat

alone, on_two = Scenarios(1), Scenarios(2)
KINDS = {name: getattr(trl, f"{name}Trainer") for name in ("GRPO", "RLOO", "DPO", "SFT")}
PROMPTS = 12  # A generation is 4 prompts with 2 completions each, so an epoch has 3.


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "true")


def prompts(stream=False, size=PROMPTS, **columns):
    rows = {"prompt": [f"{row} " for row in range(size)]}
    table = datasets.Dataset.from_dict(rows | {name: [v] * size for name, v in columns.items()})
    # With as many files as ranks, a split by file would give each rank whole generations.
    return table.to_iterable_dataset(num_shards=2) if stream else table


class Result(NamedTuple):
    rows: list
    """The prompts of all ranks, for each generation or else for each batch."""
    advantages: list
    weights: list
    counts: list
    """After each batch, the count by which an online trainer knows when to generate."""


def run(folder, name, dataset, start=None, source="whole", constant=False, told=False, **arguments):
    """An unbroken run, or the rest of it from step `start`. Any warning about data is an error."""
    rows, advantages, counts, online = [], [], [], name in ("GRPO", "RLOO")

    def reward(prompts, completion_ids, **_):
        rows.append(gather_object([int(prompt) for prompt in prompts]))
        noise = [0 if constant else sum(ids) for ids in completion_ids]
        return [float(prompt) + value for prompt, value in zip(prompts, noise, strict=True)]

    class Mixed(TrainerMixin, KINDS[name]):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if online:
                advantages.extend(inputs["advantages"].flatten().tolist())
            else:
                firsts = inputs["input_ids"].chunk(2 if name == "DPO" else 1)[0][:, 0] - 2
                rows.append(self.accelerator.gather(firsts).tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(getattr(trainer, "_step", None))

        on_substep_end = on_step_end

    def model():
        transformers.set_seed(0)
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
        config = transformers.GPT2Config(vocab_size=32, bos_token_id=1, eos_token_id=1, **sizes)
        return transformers.GPT2LMHeadModel(config)

    extra = {"reward_funcs": reward} if online else {"ref_model": model()} if name == "DPO" else {}
    if "collator" in arguments:
        extra["data_collator"] = arguments.pop("collator")
    settings = {"bf16": False, "gradient_checkpointing": False, "max_steps": 7}
    if online:
        settings |= {"num_generations": 2, "max_completion_length": 2, "beta": 0.0}
    if start is not None:
        settings["save_strategy"] = "no"
    config = getattr(trl, f"{name}Config")
    arguments = training_arguments(
        folder / ("rest" if start else "whole"), config, **settings | arguments
    )
    trainer = Mixed(
        model(), args=arguments, train_dataset=dataset, processing_class=tokenizer(), **extra
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Counting)
    with warnings.catch_warnings():
        if not told:
            warnings.simplefilter("error", DataWarning)
            allow_replays_of_old_datasets()
        trainer.train(start and f"{folder / source}/checkpoint-{start}")
    trainer.accelerator.wait_for_everyone()
    weights = [weight.tolist() for weight in trainer.model.parameters()]
    return Result(rows, advantages, weights, counts)


# TRL's online trainers take streams only in its newer versions.
DATA = pytest.mark.parametrize(
    "stream",
    [pytest.param(False, id="table"), pytest.param(True, id="stream", marks=pytest.mark.newest)],
)


@DATA
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_an_online_trainer_resumes_in_any_epoch_and_on_other_ranks(name, stream, tmp_path):
    def on_two_ranks():
        whole = run(tmp_path, name, prompts(stream))
        assert any(whole.advantages)
        for start in (3, 4):
            rest = run(tmp_path, name, prompts(stream), start)
            assert (rest.rows, rest.weights) == (whole.rows[start:], whole.weights)
        return whole.rows

    def on_one_rank():
        assert run(tmp_path, name, prompts(stream), 4, batch=8).rows == whole[4:]
        for start in (3, 4):  # A generation now lasts two batches.
            rest = run(
                tmp_path, name, prompts(stream), start, accumulation=2, save_strategy="steps"
            )
            assert rest.rows == whole[start:]

    whole = launch(2, on_two_ranks)[0]
    assert all(rows[::2] == rows[1::2] for rows in whole)
    first, second = flat(whole[:3])[::2], flat(whole[3:6])[::2]
    assert sorted(first) == sorted(second) == list(range(PROMPTS))
    assert first != second
    launch(1, on_one_rank)
    assert launch(2, run, tmp_path, name, prompts(stream), 5, "rest")[0].rows == whole[5:]


@DATA
def test_a_reward_that_is_constant_for_a_prompt_gives_no_advantage(stream, tmp_path):
    def check():
        # Each group has completions on both ranks.
        layout = {"batch": 3, "num_generations": 2, "max_steps": 4, "save_strategy": "no"}
        assert set(run(tmp_path, "GRPO", prompts(stream), constant=True, **layout).advantages) == {
            0
        }

    launch(2, check)


@DATA
def test_a_generation_that_lasts_several_steps(stream, tmp_path):
    common = {"generation_batch_size": 8, "batch": 2}
    whole = launch(2, lambda: run(tmp_path, "GRPO", prompts(stream), max_steps=12, **common))[
        0
    ].rows

    def on_two_ranks():
        assert run(tmp_path, "GRPO", prompts(stream), 8, max_steps=12, **common).rows == whole[4:]
        with pytest.warns(DataWarning, match="saved inside a generation"):
            rest = run(tmp_path, "GRPO", prompts(stream), 9, told=True, max_steps=12, **common)
        assert rest.rows == whole[4:]

    def on_one_rank():
        # A generation now lasts 4 steps, and step 2 would be in the middle of one.
        rest = run(tmp_path, "GRPO", prompts(stream), 2, max_steps=14, **common)
        assert rest.rows == whole[1:4]
        with pytest.raises(StateError, match="inside a generation that lasts 2 batches"):
            run(tmp_path, "GRPO", prompts(stream), 3, **common)
        with pytest.raises(StateError, match="ignore_data_skip"):
            run(tmp_path, "GRPO", prompts(stream, size=16), 2, **common)
        with pytest.raises(StateError, match="ignore_data_skip"):
            run(tmp_path, "GRPO", prompts(stream), 2, generation_batch_size=4, batch=2)

    launch(2, on_two_ranks)
    launch(1, on_one_rank)


@alone
def test_generations_stay_in_step_after_an_epoch_that_ends_on_a_short_step(tmp_path):
    # An epoch is 2 generations of 2 batches, so its steps have 3 batches and 1.
    common = {"batch": 4, "steps_per_generation": 2, "accumulation": 3, "max_steps": 6}
    whole = run(tmp_path, "GRPO", prompts(size=8), **common)
    with pytest.warns(DataWarning, match="saved inside a generation"):
        rest = run(tmp_path, "GRPO", prompts(size=8), 3, told=True, **common)
    assert (rest.rows, rest.counts) == (whole.rows[3:], whole.counts[7:])
    rest = run(tmp_path, "GRPO", prompts(size=8), 2, **common)
    assert (rest.counts, rest.weights) == (whole.counts[4:], whole.weights)


@alone
def test_a_table_takes_another_generation_batch_only_at_a_multiple_of_it(tmp_path):
    whole = run(tmp_path, "GRPO", prompts(), batch=4, max_steps=4)
    assert flat(run(tmp_path, "GRPO", prompts(), 2, batch=8, max_steps=3).rows) == flat(
        whole.rows[2:]
    )
    with pytest.raises(StateError, match="saved generation_batch_size"):
        run(tmp_path, "GRPO", prompts(), 1, batch=8)


@alone
def test_a_trainer_that_generates_at_each_step_does_not_repeat_its_first_prompts(tmp_path):
    class Distilling(Trainer):
        def _get_train_sampler(self, dataset):
            return RepeatSampler(dataset, 1, 4, self.args.gradient_accumulation_steps, seed=0)

    common = {"kind": Distilling, "max_steps": 2}
    whole = finish(make_trainer(tmp_path, accumulation=2, **common))
    assert resume(tmp_path, 1, accumulation=2, **common) == whole.after(1)
    with pytest.raises(StateError, match="here they come 16 at a time"):
        resume(tmp_path, 1, accumulation=4, **common)


@pytest.mark.newest
@on_two
def test_a_stream_that_was_split_before_its_groups_were_kept_whole_is_refused(tmp_path):
    # Release 0.1.0 let Hugging Face split the stream by file, and saved no `repeats`.
    with (
        mock.patch("seekloader.integrations.transformers.loader._arranges_rows", lambda _: False),
        mock.patch("seekloader.integrations.transformers.trainer.repeats_of", lambda _: None),
        mock.patch("seekloader.integrations.transformers.trainer.align"),
        mock.patch.object(TrainerMixin, "loader_options", {"tail": "pad"}),
        mock.patch("seekloader.streams.source.StreamSource.was_split_by_kind", True),
        mock.patch("seekloader.loader.choice.HuggingFaceSource._best", lambda source: source.rows),
    ):
        run(tmp_path, "GRPO", prompts(True, size=16), told=True, max_steps=1)
    with pytest.raises(StateError, match=r"mixed the groups.*ignore_data_skip"):
        run(tmp_path, "GRPO", prompts(True, size=16), 1)
    rest = run(tmp_path, "GRPO", prompts(True, size=16), 1, max_steps=2, ignore_data_skip=True)
    assert rest.rows[0][::2] == rest.rows[0][1::2]


@pytest.mark.newest
@on_two
def test_prompts_that_were_split_beforehand_are_refused(tmp_path):
    own = split_dataset_by_node(prompts(True), dist.get_rank(), 2)
    with pytest.raises(ValueError, match="same stream of prompts"):
        run(tmp_path, "GRPO", own, batch=2, max_steps=1, save_strategy="no")


@pytest.mark.parametrize("stream", [False, True], ids=["table", "stream"])
def test_dpo_resumes_in_any_epoch_and_on_another_layout(stream, tmp_path):
    def train(start=None, **layout):
        pairs = prompts(stream, chosen="3 4 ", rejected="5 6 ")
        return run(tmp_path, "DPO", pairs, start, **{"batch": 2, **layout})

    def check():
        whole = train()
        assert sorted(flat(whole.rows[:3])) == sorted(flat(whole.rows[3:6])) == list(range(PROMPTS))
        rest = train(4)
        assert (rest.rows, rest.weights) == (whole.rows[4:], whole.weights)
        halves = train(4, batch=1, accumulation=2).rows
        steps = [sorted(a + b) for a, b in zip(halves[::2], halves[1::2], strict=True)]
        assert steps == [sorted(rows) for rows in whole.rows[4:]]
        return whole.rows

    whole = launch(2, check)[0]
    rest = launch(1, lambda: train(4, batch=4))[0].rows
    # Lanes give the same global batches on any ranks, but order their rows by rank.
    assert [*map(sorted, rest)] == [*map(sorted, whole[4:])] if stream else rest == whole[4:]


@on_two
def test_dpo_gathers_from_streams_that_end_on_unequal_batches(tmp_path):
    pairs = prompts(True, size=7, chosen="3 4 ", rejected="5 6 ")
    own = split_dataset_by_node(pairs, dist.get_rank(), 2)
    rows = run(tmp_path, "DPO", own, batch=2, max_steps=2, save_strategy="no").rows
    assert sorted(flat(rows)) == list(range(7))


@alone
def test_sft_over_a_stream_resumes_at_half_the_batch_size(tmp_path):
    texts = prompts(True, completion="3 4 ").shuffle(seed=0, buffer_size=4)
    whole = run(tmp_path, "SFT", texts, batch=2, max_steps=8)
    rest = run(tmp_path, "SFT", texts, 2, batch=1, accumulation=2, max_steps=8)
    assert flat(rest.rows) == flat(whole.rows[2:])


def tokenised(shard):
    return ({"input_ids": [2 + row, 3, 4]} for row in range(4 * shard, 4 * shard + 4))


def test_sft_resumes_a_sharded_stream_on_other_ranks(tmp_path):
    def steps(batch, start=None):
        stream = ShardedStream(range(6), tokenised, lanes=6)
        return [sorted(rows) for rows in run(tmp_path, "SFT", stream, start, batch=batch).rows]

    whole = launch(2, steps, 3)[0]
    assert sorted(flat(whole[:4])) == list(range(24))
    assert launch(3, steps, 2, 2)[0] == whole[2:]


@alone
def test_sft_says_what_it_cannot_do_to_a_sharded_stream(tmp_path):
    def stream(*samples):
        return ShardedStream([0], lambda shard: samples)

    with pytest.raises(ValueError, match="cannot tokenise"):
        run(tmp_path, "SFT", stream({"text": "3 4"}))
    with pytest.raises(ValueError, match="cannot make labels"):
        run(tmp_path, "SFT", stream({"input_ids": [3, 4], "completion_mask": [0, 1]}))
    with pytest.raises(ValueError, match="cannot pack"):
        run(tmp_path, "SFT", stream({"input_ids": [3, 4]}), packing=True)


@alone
def test_sft_keeps_the_boundaries_of_custom_packs_or_refuses(tmp_path):
    packs = [{"input_ids": [3, 4, 5, 6], "position_ids": [0, 1, 0, 1]}]  # not in our form
    packs[0]["labels"] = packs[0]["input_ids"]
    stream, table = ShardedStream([0], lambda shard: packs), datasets.Dataset.from_list(packs)
    for dataset in (stream, table, table.to_iterable_dataset()):
        with pytest.raises(ValueError, match="drop the samples' position_ids"):
            run(tmp_path, "SFT", dataset, max_steps=1)
    keeping = {"collator": transformers.default_data_collator, "remove_unused_columns": False}
    assert run(tmp_path, "SFT", stream, max_steps=1, **keeping).rows == [[1]]


def test_dpo_resumes_with_reference_scores_that_are_computed_first(tmp_path):
    # TRL's ranks share those scores through the table's folder, so it must have one.
    prompts(chosen="3 4 ", rejected="5 6 ").save_to_disk(tmp_path / "pairs")

    def check():
        pairs = datasets.load_from_disk(tmp_path / "pairs")
        settings = {"batch": 2, "max_steps": 3, "precompute_ref_log_probs": True}
        whole = run(tmp_path, "DPO", pairs, **settings)
        assert sorted(flat(whole.rows)) == list(range(PROMPTS))
        rest = run(tmp_path, "DPO", pairs, 2, **settings)
        assert (rest.rows, rest.weights) == (whole.rows[2:], whole.weights)

    launch(2, check)
