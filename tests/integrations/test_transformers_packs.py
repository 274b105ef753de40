"""Trainer and SFTTrainer over packs: no setting is needed, and a model that leaks is refused."""

import random
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from torch.utils import data

from seekloader import BalancedPackSampler, DataWarning, PackedDataset, ShardedStream, pack
from seekloader.integrations.transformers import Trainer, TrainerMixin, leaks
from tests.integrations.hf_support import Scenarios
from tests.integrations.packs_support import (
    EOS,
    LENGTH,
    documents,
    flash_on_the_cpu,
    make_model,
    mean_loss,
)
from tests.integrations.trainer_support import tokenizer, training_arguments

alone, on_two = Scenarios(1), Scenarios(2)


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "true")


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


def table():
    return PackedDataset(list(documents()), LENGTH, eos=EOS)


def packs(shard=None):
    return pack(documents(), LENGTH, eos=EOS, whole=True)


class Stream(data.IterableDataset):
    def __iter__(self):
        return packs()


def stored():
    return datasets.Dataset.from_list(list(packs()))


DATASETS = {
    "table": table,
    "concat": lambda: data.ConcatDataset([data.Subset(table(), range(len(table())))]),
    "stream": Stream,
    "sharded": lambda: ShardedStream([0], packs),
    "stored": stored,
    "with a mask": lambda: stored().map(lambda row: {"attention_mask": [1] * LENGTH}),
    "stored stream": lambda: stored().to_iterable_dataset(),
}


def make(folder, model, kind=Trainer, dataset=table, keywords=None, batch=8, **arguments):
    """By default, one step on all the packs that leaves the weights as they are."""
    settings = {"max_steps": 1, "learning_rate": 0.0, "save_strategy": "no", "bf16": False}
    config = transformers.TrainingArguments
    if issubclass(kind, trl.SFTTrainer):
        config, settings = trl.SFTConfig, settings | {"max_length": 8}  # Packs are not truncated.
    trainer = kind(
        model,
        args=training_arguments(folder, config, batch, **settings | arguments),
        train_dataset=dataset(),
        eval_dataset=dataset(),
        **{"processing_class": tokenizer(), **(keywords or {})},
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def assert_as_singly(trainer, note=None):
    wanted = pytest.approx(mean_loss(make_model()), 1e-5)
    assert trainer.train().training_loss == wanted, note
    assert trainer.evaluate()["eval_loss"] == wanted, note


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
@alone
def test_every_dataset_of_packs_gives_the_loss_of_its_documents(kind, tmp_path):
    for name, dataset in DATASETS.items():
        for attention in ("sdpa", "flash_attention_2"):
            trainer = make(tmp_path, model := make_model(), kind, dataset, use_cache=True)
            model.config._attn_implementation_internal = attention
            with flash_on_the_cpu():
                assert_as_singly(trainer, (name, attention))
    skipping = {"dataset_kwargs": {"skip_prepare_dataset": True}} if kind is SFTTrainer else {}
    trainer = make(tmp_path, make_model(), kind, dataloader_num_workers=1, **skipping)
    assert_as_singly(trainer)
    assert trainer.evaluate(table())["eval_loss"] == pytest.approx(mean_loss(make_model()), 1e-5)


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
@alone
def test_no_collator_loses_the_labels_or_boundaries(kind, tmp_path):
    labelling = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)

    def only_tokens(rows):
        ids = torch.stack([row["input_ids"] for row in rows])
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids}

    def counting(rows):
        return only_tokens(rows) | {"position_ids": torch.arange(LENGTH).repeat(len(rows), 1)}

    def joining(rows):
        return {key: part.view(1, -1) for key, part in counting(rows).items()}

    class Flattening(transformers.DataCollatorWithFlattening):
        pass

    collators = [
        *(counting, joining, Flattening()),
        *(labelling, lambda rows: labelling(rows), only_tokens, transformers.default_data_collator),
        transformers.DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=16),
        transformers.DataCollatorWithFlattening(),
    ]
    for collator in collators:
        keywords = {"data_collator": collator}
        assert_as_singly(make(tmp_path, make_model(), kind, keywords=keywords), collator)

    def flattening(rows):
        return {key: part.view(1, -1) for key, part in only_tokens(rows).items()}

    def padding(rows):
        return {k: torch.cat([v, v[:, -1:]], 1) for k, v in counting(rows).items()}

    for collator in (flattening, padding):
        with pytest.raises(ValueError, match="drops their position_ids"):
            make(tmp_path, make_model(), kind, keywords={"data_collator": collator}).train()


@alone
def test_a_subclass_may_bring_its_own_loader_or_sampler(tmp_path):
    class Loading(Trainer):
        def get_train_dataloader(self):
            loader = data.DataLoader(self.train_dataset, 8, collate_fn=self.data_collator)
            return self.accelerator.prepare(loader)

    class Balancing(Trainer):
        def _get_train_sampler(self, dataset=None):
            return BalancedPackSampler(self.train_dataset)

    for kind in (Loading, Balancing):
        assert_as_singly(make(tmp_path, make_model(), kind))


@on_two
def test_balanced_packs_are_dealt_in_turns(tmp_path):
    class Balancing(Trainer):
        def _get_train_sampler(self, dataset=None):
            return BalancedPackSampler(self.train_dataset, group=4, ranks=2)

    rising = PackedDataset([[5] * size for size in (13, 16, 19, 22)], LENGTH)
    trainer = make(tmp_path, make_model(), Balancing, lambda: rising, batch=2)
    batch = next(iter(trainer.get_train_dataloader()))
    assert (batch["input_ids"] == 5).sum() == 13 + 22 == 16 + 19


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
@alone
def test_rebuilt_packs_stay_apart_or_are_refused(kind, tmp_path):
    def with_padding_mask(row):
        return {**row, "attention_mask": torch.as_tensor(row["input_ids"]) != 0}

    for dataset in (
        lambda: [dict(sorted(row.items())) for row in packs()],
        lambda: [with_padding_mask(row) for row in packs()],
        lambda: stored().map(with_padding_mask),
    ):
        assert_as_singly(make(tmp_path, make_model(), kind, dataset))

    def without_positions(shard):
        return ({key: row[key] for key in ("input_ids", "labels")} for row in packs())

    with pytest.raises(ValueError, match="lost their position_ids"):
        make(tmp_path, make_model(), kind, lambda: ShardedStream([0], without_positions)).train()


@alone
def test_sft_refuses_a_stream_that_it_cannot_prepare(tmp_path):
    class Unlabelled(data.IterableDataset):
        def __iter__(self):
            return documents()

    with pytest.raises(ValueError, match="cannot make labels"):
        make(tmp_path, make_model(), SFTTrainer, Unlabelled).train()
    with pytest.raises(ValueError, match="cannot pack a PackedDataset"):
        make(tmp_path, make_model(), SFTTrainer, packing=True)


@alone
def test_only_packs_are_treated_as_packs(tmp_path):
    rows = [next(pack([[5] * size], size)) for size in (3, 4)]
    examples = [{key: part.tolist() for key, part in row.items()} for row in rows]
    keywords = {"data_collator": transformers.DataCollatorWithFlattening()}
    trainer = make(tmp_path, make_model(), dataset=lambda: examples, keywords=keywords)
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape == (1, 7)
    with pytest.raises(ValueError, match="Pack every source"):
        make(tmp_path, make_model(), dataset=lambda: [rows[0], {"input_ids": [5] * 3}]).train()


@alone
def test_packs_stay_apart_when_their_labels_are_removed_or_replaced(tmp_path):
    texts = [[5, 6, 7], [8, 9, 10, 11, 12], [13, 14, 15, 16], [17, 18, 19, 20]]
    whole = datasets.Dataset.from_list(list(pack(texts, 8)))
    wanted = pytest.approx(
        make(tmp_path, make_model(), dataset=lambda: whole).train().training_loss
    )
    labelling = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    for dataset, keywords in (
        (lambda: whole.map(lambda row: {"labels": row["input_ids"]}), {}),
        (lambda: [{**row, "labels": row["input_ids"]} for row in pack(texts, 8)], {}),
        (lambda: [row | {"labels": row["input_ids"]} for row in pack(texts, 8)], {}),
        (lambda: whole.remove_columns("labels"), {"data_collator": labelling}),
    ):
        trainer = make(tmp_path, make_model(), dataset=dataset, keywords=keywords)
        assert trainer.train().training_loss == wanted
        assert trainer.evaluate()["eval_loss"] == wanted


@alone
def test_stored_packs_beside_other_rows_are_refused(tmp_path):
    example = {"input_ids": [5, 6, 7], "position_ids": [0, 1, 2], "labels": [5, 6, 7]}
    shorter = {key: part.tolist() for key, part in next(pack([[5, 6], [7]], 3)).items()}
    keywords = {"data_collator": transformers.DataCollatorWithFlattening()}
    for rows in ([example, *stored()], [*stored(), example], [*stored(), shorter]):
        mixed = partial(datasets.Dataset.from_list, rows)
        with pytest.raises(ValueError, match="Pack every source"):
            make(tmp_path, make_model(), dataset=mixed, keywords=keywords).train()


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5", "qwen3-next", "bloom"])
@alone
def test_a_model_that_ignores_the_boundaries_is_refused(name, tmp_path):
    # With weights as small as a fresh model's, the leak is below the rounding of bfloat16.
    for kind, settings in ((Trainer, {}), (Trainer, {"bf16": True}), (SFTTrainer, {})):
        trainer = make(tmp_path, make_model(name, initializer_range=0.02), kind, **settings)
        for call in (trainer.train, trainer.evaluate):
            with pytest.raises(ValueError, match="leaks between"):
                call()
        assert trainer.state.global_step == 0
        trainer.accelerator.state._reset_state(True)


@alone
def test_a_model_is_refused_in_just_the_versions_in_which_it_leaks(tmp_path):
    """RoBERTa does in transformers 5.3."""
    model, positions = make_model("roberta"), torch.tensor([[0, 1, 0, 1]])
    one, other = (
        model(torch.tensor([[first, 5, 6, 7]]), position_ids=positions, use_cache=False).logits
        for first in (3, 4)
    )
    is_sound = torch.equal(one[:, 2:], other[:, 2:])
    with nullcontext() if is_sound else pytest.raises(ValueError, match="leaks between"):
        assert make(tmp_path, model).train().global_step == 1


@alone
def test_the_user_may_accept_a_leak(tmp_path):
    accepting = make(tmp_path, make_model("bloom"), keywords={"check_packs": False})
    assert accepting.train().global_step == 1


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5))


SOUND = {
    "dropout": (lambda: make_model("gpt2", "eager"), {}),
    "bfloat16": (lambda: make_model().bfloat16(), {}),
    "experts": (lambda: make_model("mixtral", output_router_logits=True), {"bf16": True}),
    "checkpoints": (
        lambda: make_model(attention_dropout=0.5),
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ),
    "lora": (lambda: with_lora(make_model()), {"gradient_checkpointing": True}),
}


def trained(folder, name, check):
    """The weights, modes and random state that a run ends with."""
    build, settings = SOUND[name]
    settings = settings | {"batch": 1, "accumulation": 2, "max_steps": 2, "learning_rate": 0.01}
    trainer = make(folder, model := build(), keywords={"check_packs": check}, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        trainer.train()
    draws = random.random(), np.random.rand(), torch.rand(()).item()
    return [p.tolist() for p in model.parameters()], [m.training for m in model.modules()], draws


@pytest.mark.parametrize("name", SOUND)
@alone
def test_a_sound_model_is_tried_once_and_trains_as_if_it_had_not_been(name, tmp_path):
    with mock.patch.object(leaks, "_gradient_leaks", wraps=leaks._gradient_leaks) as tried:
        assert trained(tmp_path, name, True) == trained(tmp_path, name, False)
    assert tried.call_count == 1


@alone
def test_a_sharded_model_is_judged_by_its_outputs(tmp_path):
    with mock.patch.object(leaks, "_is_sharded", return_value=True):
        for model in (make_model("gpt2"), make_model("mixtral").bfloat16()):
            assert make(tmp_path, model).train().global_step == 1
        for model in (make_model("bloom"), make_model("bloom").bfloat16()):
            with pytest.raises(ValueError, match="leaks between"):
                make(tmp_path, model).train()


@alone
def test_context_parallelism_is_refused(tmp_path):
    trainer = make(tmp_path, make_model())
    with (
        mock.patch.object(trainer, "get_cp_size", return_value=2),
        pytest.raises(ValueError, match="Context parallelism"),
    ):
        trainer.train()


def under_fsdp(trainer, version):
    """Accelerate chooses FSDP only on accelerators, but does the rest as well on the CPU."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version, auto_wrap_policy="transformer_based_wrap", use_orig_params=True
    )
    state = trainer.accelerator.state
    state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
    state.device, trainer.is_fsdp_enabled = torch.device("cpu"), True  # not "cpu:0"
    return trainer


@pytest.mark.newest
@pytest.mark.parametrize("version", [2, 1])
@on_two
def test_under_fsdp_all_ranks_try_the_model_when_any_has_packs(version, tmp_path):
    example = {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}
    mixed = [example, example, example, next(packs()), next(packs()), example]

    def run(name, dataset, check=True, **arguments):
        settings = {"train_sampling_strategy": "sequential", "per_device_eval_batch_size": 1}
        keywords, settings = {"check_packs": check}, settings | arguments
        trainer = make(tmp_path, make_model(name), Trainer, dataset, keywords, **settings)
        return under_fsdp(trainer, version)

    trainer = run("llama", table, batch=2)
    own = torch.tensor(trainer.train().training_loss)
    assert trainer.accelerator.reduce(own, "mean") == pytest.approx(mean_loss(make_model()), 1e-5)

    steps, losses = {"batch": 1, "max_steps": 3, "learning_rate": 0.01}, []
    with mock.patch.object(leaks, "_output_leaks", wraps=leaks._output_leaks) as tried:
        for check in (True, False):
            trainer = run("llama", lambda: mixed, check, **steps)
            losses.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert tried.call_count == 1
    assert losses[0] == losses[1]

    trainer = run("bloom", lambda: mixed, **steps)
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(ValueError, match="leaks between"):
            call()
    assert trainer.state.global_step == 1


class Summing(torch.nn.Module):
    """It takes no other keywords, and has no `get_input_embeddings`."""

    def __init__(self, leaky):
        super().__init__()
        self.table, self.leaky = torch.nn.Embedding(32, 32), leaky

    def forward(self, input_ids, position_ids, labels):
        scores = self.table(input_ids).cumsum(1) if self.leaky else self.table(input_ids)
        return {"loss": torch.nn.functional.cross_entropy(scores.mT[..., :-1], labels[:, 1:])}


@alone
def test_a_model_of_the_users_own_gets_what_it_takes_and_is_tried_too(tmp_path):
    assert make(tmp_path, Summing(False), keywords={"processing_class": None}).train().global_step
    with pytest.raises(ValueError, match="Summing leaks"):
        make(tmp_path, Summing(True), keywords={"processing_class": None}).train()


@on_two
def test_on_two_ranks(tmp_path):
    assert trained(tmp_path, "checkpoints", True) == trained(tmp_path, "checkpoints", False)
    wanted = pytest.approx(mean_loss(make_model()), 1e-5)
    assert len(list(packs())) == len(table()) == 4
    for dataset in (table, Stream):  # Accelerate deals a stream's batches out for evaluation.
        trainer = make(tmp_path, model := make_model(), Trainer, dataset, batch=2)
        model.config._attn_implementation_internal = "flash_attention_2"
        trainer.args.per_device_eval_batch_size = 2
        with flash_on_the_cpu():
            own = torch.tensor(trainer.train().training_loss)
            assert trainer.accelerator.reduce(own, "mean").item() == wanted
            assert trainer.evaluate()["eval_loss"] == wanted
    with pytest.raises(ValueError, match="leaks between"):
        make(tmp_path, make_model("bloom"), batch=2).train()
