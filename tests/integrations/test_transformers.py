"""Trainer's arguments, samplers and subclasses, with our loader in it."""

from functools import partial

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data
from trl import SFTConfig, SFTTrainer

import seekloader
from seekloader import StateError, Topology
from seekloader.integrations.transformers import Trainer, TrainerMixin
from seekloader.integrations.transformers.trainer import NEEDED
from tests.integrations.hf_support import LENGTHS, NATIVE, OwnShare, Scenarios, launch
from tests.integrations.trainer_support import (
    Examples,
    assert_resumes,
    collate,
    finish,
    make_trainer,
    resume,
    tokenizer,
    train,
    training_arguments,
)
from tests.support.data import Countdown, Rows, flat

on_two, alone = Scenarios(2), Scenarios(1)


def with_sampler(make):
    class Own(Trainer):
        def _get_train_sampler(self, dataset=None):
            return make(dataset)

    return Own


def order(loader):
    return flat(batch["row"].tolist() for batch in loader)


@pytest.mark.newest
@alone
def test_the_loader_is_built_from_the_training_arguments(tmp_path):
    loader = make_trainer(
        tmp_path,
        batch=5,
        dataloader_drop_last=True,
        dataloader_num_workers=2,
        dataloader_prefetch_factor=3,
        dataloader_persistent_workers=True,
        dataloader_pin_memory=True,
        dataloader_multiprocessing_context="fork",
        extra={"loader_options": {"max_errors": 2}},
    ).get_train_dataloader()
    assert type(loader) is seekloader.DataLoader
    assert type(loader.sampler) is seekloader.RandomSampler
    assert (loader.batch_size, loader.drop_last, len(loader)) == (5, True, 4)
    assert (loader.num_workers, loader.prefetch_factor, loader.max_errors) == (2, 3, 2)
    assert loader.persistent_workers
    assert loader.multiprocessing_context.get_start_method() == "fork"
    with pytest.raises(ValueError, match="but got 'batch_size'"):
        make_trainer(tmp_path, extra={"loader_options": {"batch_size": 2}})
    with pytest.raises(ValueError, match="Trainer would hang"):
        make_trainer(tmp_path, extra={"loader_options": {"tail": "exact"}})


@alone
def test_the_order_follows_data_seed_and_else_seed(tmp_path):
    def rows(**arguments):
        return order(make_trainer(tmp_path, **arguments).get_train_dataloader())

    assert rows(seed=1) != rows(seed=2)
    assert rows(seed=1, data_seed=2) == rows(seed=2)
    assert rows(train_sampling_strategy="sequential") == list(range(24))
    assert rows(kind=with_sampler(seekloader.RandomSampler), data_seed=2) == rows(seed=2)
    seeded = with_sampler(lambda dataset: seekloader.RandomSampler(dataset, seed=1))
    assert rows(kind=seeded, data_seed=2) == rows(seed=1)


@alone
def test_unused_columns_are_removed_unless_told_otherwise(tmp_path):
    table = datasets.Dataset.from_list([Examples(8)[row] for row in range(8)])
    for dataset in (table, Examples(8)):
        for remove in (True, False):
            trainer = make_trainer(tmp_path, dataset=dataset, remove_unused_columns=remove)
            trainer.data_collator = lambda examples: set(examples[0])
            assert ("text" in next(iter(trainer.get_train_dataloader()))) != remove


@alone
def test_a_transform_still_gets_whole_batches_and_resumes(tmp_path):
    def augment(batch):
        assert len(batch["row"]) == 4
        return {**batch, "noise": np.random.rand(4), "labels": batch["row"]}

    table = datasets.Dataset.from_dict({"row": range(24)}).with_transform(augment)
    assert_resumes(tmp_path, (8,), dataset=table)


def test_length_grouping_is_ours_and_survives_a_change_of_layout(tmp_path):
    common = {"dataset": Examples(96), "train_sampling_strategy": "group_by_length"}
    common["num_train_epochs"] = 2
    whole = launch(2, lambda: assert_resumes(tmp_path, (15,), **common))[0]

    def other_layout():
        assert resume(tmp_path, 15, batch=6, **common).rows == whole.after(15).rows
        large = datasets.Dataset.from_dict({"row": range(20_000), "length": [3] * 20_000})
        trainer = make_trainer(
            tmp_path, **{**common, "dataset": large}, batch=32, remove_unused_columns=False
        )
        sampler = trainer.get_train_dataloader().sampler
        assert type(sampler) is seekloader.LengthGroupedSampler
        assert (sampler.window, sampler.group) == (4096, 256)

    launch(1, other_layout)
    assert sorted(whole.rows[:96]) == list(range(96))
    assert whole.rows[:96] != whole.rows[96:]
    lengths = np.array([LENGTHS[row % 48] for row in whole.rows]).reshape(-1, 4)
    assert lengths.sum() > 0.85 * 4 * lengths.max(axis=1).sum()


@pytest.mark.newest
@on_two
def test_batch_rebalance_gives_stocks_batches_and_resumes(tmp_path):
    common = {"train_sampling_strategy": "batch_rebalance", "batch": 2, "accumulation": 2}
    stock = train(tmp_path, kind=transformers.Trainer, save_strategy="no", **common)
    whole = assert_resumes(tmp_path, (4,), **common)
    assert whole.rows == stock.rows
    for batch in (3, 6):
        with pytest.raises(StateError, match="ignore_data_skip=True"):
            resume(tmp_path, 4, **{**common, "batch": batch})
    with pytest.warns(UserWarning, match="No sample is lost"):
        rows = resume(tmp_path, 6, **{**common, "batch": 3}).rows
    assert sorted(rows) == list(range(24))


@on_two
def test_an_overridden_sampler_keeps_its_order_and_is_split_once(tmp_path):
    def run(make, **arguments):
        return assert_resumes(tmp_path, (4,), kind=with_sampler(make), **arguments).rows

    assert run(lambda _: Countdown(24)) == list(range(23, -1, -1)) * 3
    for make in (data.RandomSampler, data.DistributedSampler):
        rows = run(make)
        assert sorted(rows[24:48]) == list(range(24))
        assert rows[:24] != rows[24:48]
    own = {"extra": {"loader_options": {"shard": False}}}
    assert sorted(run(lambda _: OwnShare(24, dist.get_rank(), 2), **own)[24:48]) == list(range(24))


@on_two
def test_every_native_sampler_trains_and_resumes(tmp_path):
    for name, make in NATIVE.items():
        common = {"kind": with_sampler(make), "dataset": Examples(48), "num_train_epochs": 2}
        whole = assert_resumes(tmp_path, (4,), data_seed=0, save_steps=4, **common)
        sampler = make(Rows(48))
        given = {"batch_sampler" if name == "tokens" else "sampler": sampler}
        plain = seekloader.DataLoader(Rows(48), seed=0, topology=Topology(0, 1), **given)
        expected = flat(batch.tolist() for batch in plain)
        assert whole.rows[: len(expected)] == expected, name
        assert whole.epoch == 2


@alone
def test_a_mixtures_new_weights_are_in_the_checkpoint(tmp_path):
    class Reweights(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == 2:
                train_dataloader.sampler.set_weights([0, 1])

    common = {"kind": with_sampler(NATIVE["mixture"]), "dataset": Examples(48), "max_steps": 6}
    whole = assert_resumes(tmp_path, (1, 2, 3), callbacks=[Reweights()], **common)
    assert min(whole.rows[:8]) < 40 <= min(whole.rows[8:])


def test_processes_that_share_a_replica_get_the_same_batches(tmp_path):
    def run():
        trainer = make_trainer(tmp_path)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
        trainer.accelerator.state.device_mesh = mesh
        return [(b["row"].tolist(), b["noise"].tolist()) for b in trainer.get_train_dataloader()]

    first, peer, second, _ = launch(4, run)
    assert first == peer
    assert sorted(flat(rows for rows, _ in first + second)) == list(range(24))


@on_two
def test_split_batches(tmp_path):
    split = assert_resumes(tmp_path, (4,), batch=8, accelerator_config={"split_batches": True})
    assert split.steps == train(tmp_path, save_strategy="no").steps


@on_two
def test_evaluation_and_prediction_are_stocks(tmp_path):
    def results(kind):
        trainer = make_trainer(tmp_path, kind, save_strategy="no", per_device_eval_batch_size=4)
        trainer.model.eval()
        found = trainer.predict(Examples(21)).predictions.tolist()
        return found, type(trainer.get_eval_dataloader()), trainer.evaluate()["eval_loss"]

    assert results(Trainer) == results(transformers.Trainer)
    metrics = {"compute_metrics": lambda found: {"rows": found.predictions.tolist()}}
    trainer = make_trainer(
        tmp_path, dataset=Examples(21), eval_strategy="steps", eval_steps=1, extra=metrics
    )
    trainer.train()  # Some of these evaluations fall on the training loader's short last batch.
    logged = [entry["eval_rows"] for entry in trainer.state.log_history if "eval_rows" in entry]
    assert logged == [list(range(5))] * 9


@on_two
def test_prediction_through_a_loader_of_ours_gives_each_row_once(tmp_path):
    trainer = make_trainer(tmp_path)
    collator = trainer._get_collator_with_removed_columns(collate)
    for batches in ({"batch_sampler": [[0, 1, 2], [3], [4, 5, 6, 7, 8]]}, {"batch_size": 2}):
        trainer.get_test_dataloader = partial(seekloader.DataLoader, collate_fn=collator, **batches)
        assert trainer.predict(Examples(9)).predictions.tolist() == list(range(9))


@on_two
def test_ranks_that_disagree_are_stopped_before_training(tmp_path):
    with pytest.raises(RuntimeError, match="disagree on the loader's seed"):
        train(tmp_path, data_seed=dist.get_rank())
    with pytest.raises(RuntimeError, match="disagree on the loader's dataset length"):
        train(tmp_path, dataset=Examples(24 + dist.get_rank()))


@on_two
def test_a_loader_of_the_users_own(tmp_path):
    def returning(kind, size=24, **arguments):
        class Own(Trainer):
            def get_train_dataloader(self):
                collator = self._get_collator_with_removed_columns(collate)
                loader = kind(Examples(size), 4, shuffle=True, collate_fn=collator, **arguments)
                return self.accelerator.prepare(loader)

        return Own

    whole = assert_resumes(tmp_path, (4,), kind=returning(seekloader.DataLoader))
    assert sorted(whole.rows[:24]) == list(range(24))
    assert assert_resumes(tmp_path, (4,), kind=returning(data.DataLoader)).rows == whole.rows
    method = returning(data.DataLoader).get_train_dataloader.__wrapped__
    before_ours = type("Mixed", (type("Own", (), {method.__name__: method}), Trainer), {})
    assert train(tmp_path, kind=before_ours, save_strategy="no").rows == whole.rows
    with pytest.raises(TypeError, match=r"cannot keep its place.*has its own __iter__"):
        train(
            tmp_path, kind=returning(type("Own", (data.DataLoader,), {"__iter__": list.__iter__}))
        )
    with pytest.raises(TypeError, match=r"Build it with seekloader\.DataLoader"):
        train(tmp_path, kind=returning(lambda *args, **kwargs: []))
    with pytest.raises(ValueError, match="Trainer would hang"):
        train(tmp_path, kind=returning(seekloader.DataLoader, 17, tail="exact"))


@on_two
def test_an_unprepared_loader_is_not_split_again(tmp_path):
    rank = dist.get_rank()
    for sampler in (range(rank, 24, 2), data.DistributedSampler(range(24))):

        class Own(Trainer):
            order = sampler

            def get_train_dataloader(self):
                collator = self._get_collator_with_removed_columns(collate)
                return data.DataLoader(Examples(24), 4, sampler=self.order, collate_fn=collator)

        whole = assert_resumes(tmp_path, (4,), kind=Own, num_train_epochs=2)
        assert sorted(whole.rows[:24]) == sorted(whole.rows[24:]) == list(range(24))


@alone
def test_a_checkpoint_for_ray_tune_holds_the_place(tmp_path):
    class Tuning(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer._tune_save_checkpoint(str(tmp_path))

    trainer = make_trainer(tmp_path, callbacks=[Tuning()], save_strategy="no")
    whole = finish(trainer)
    assert resume(tmp_path, 8).steps == whole.after(8).steps


def assert_subclass_resumes(folder, base, build):
    """`build(kind, folder, batch)` makes a trainer whose rows start with their number plus 2."""

    class Mixed(TrainerMixin, base):
        def training_step(self, model, inputs, *args):
            seen.append(self.accelerator.gather(inputs["input_ids"][:, 0] - 2).tolist())
            return super().training_step(model, inputs, *args)

    def run(name, batch, checkpoint=None):
        transformers.set_seed(0)
        seen.clear()
        trainer = build(Mixed, folder / name, batch)
        trainer.train(checkpoint and str(folder / "whole" / checkpoint))
        trainer.accelerator.wait_for_everyone()
        return flat(seen), [parameter.tolist() for parameter in trainer.model.parameters()], trainer

    seen = []
    rows, weights, _ = run("whole", 4)
    assert sorted(rows[:24]) == sorted(rows[24:]) == list(range(24))
    assert run("same", 4, "checkpoint-4")[:2] == (rows[32:], weights)
    changed, _, trainer = run("changed", 2, "checkpoint-4")
    assert changed == rows[32:]
    return trainer


@on_two
def test_seq2seq_trainer(tmp_path):
    examples = [{"input_ids": [row + 2, 1], "labels": [row + 2, 1]} for row in range(24)]

    def build(kind, folder, batch):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
        arguments = training_arguments(
            *(folder, transformers.Seq2SeqTrainingArguments, batch),
            num_train_epochs=2,
            save_steps=4,
            predict_with_generate=True,
            generation_max_length=3,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
        return kind(model, arguments, collator, examples, processing_class=tokenizer())

    trainer = assert_subclass_resumes(tmp_path, transformers.Seq2SeqTrainer, build)
    stock = build(transformers.Seq2SeqTrainer, tmp_path, 4)
    stock.model.load_state_dict(trainer.model.state_dict())
    ours, theirs = trainer.predict(examples[:16]), stock.predict(examples[:16])
    assert ours.predictions.tolist() == theirs.predictions.tolist()
    assert ours.label_ids[:, 0].tolist() == list(range(2, 18))


@on_two
def test_sft_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")  # TRL otherwise sends telemetry.
    texts = datasets.Dataset.from_dict({"text": [f"{row} {row % 3} 7 " for row in range(24)]})

    def build(kind, folder, batch):
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
        config = transformers.GPT2Config(vocab_size=32, bos_token_id=1, eos_token_id=1, **sizes)
        arguments = training_arguments(
            folder, SFTConfig, batch, num_train_epochs=2, save_steps=4, bf16=False
        )
        model = transformers.GPT2LMHeadModel(config)
        return kind(model, arguments, train_dataset=texts, processing_class=tokenizer())

    assert_subclass_resumes(tmp_path, SFTTrainer, build)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="Name it first"):
        type("Late", (transformers.Seq2SeqTrainer, TrainerMixin), {})


@pytest.mark.parametrize("name", NEEDED)
def test_a_version_without_a_seam_is_refused(name, monkeypatch):
    if NEEDED[name]:
        monkeypatch.setattr(transformers.Trainer, name, lambda self: None)
        with pytest.raises(RuntimeError, match=f"{name} has no parameter"):
            Trainer(torch.nn.Identity())
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(RuntimeError, match=f"has no method {name}.*Install transformers"):
        Trainer(torch.nn.Identity())


@alone
def test_a_subclass_that_bypasses_a_seam_is_refused(tmp_path):
    for name in ("_run_epoch", "set_initial_training_values", "_init_training_state"):
        kind = type("Bypassing", (Trainer,), {name: getattr(transformers.Trainer, name)})
        with pytest.raises(RuntimeError, match=f"does not call {name}"):
            train(tmp_path, kind=kind)
    train(tmp_path, max_steps=1)
    own_loop = {"_inner_training_loop": transformers.Trainer._inner_training_loop}
    with pytest.raises(RuntimeError, match="does not call _inner_training_loop"):
        resume(tmp_path, 1, kind=type("Bypassing", (Trainer,), own_loop))


@alone
def test_stock_trainer_is_unchanged(tmp_path):
    before = train(tmp_path / "before", kind=transformers.Trainer, save_strategy="no")
    train(tmp_path / "ours", save_strategy="no")
    assert train(tmp_path, kind=transformers.Trainer, save_steps=9) == before
    assert "seekloader" not in (tmp_path / "checkpoint-9" / "trainer_state.json").read_text()
