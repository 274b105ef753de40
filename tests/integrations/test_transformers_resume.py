"""`resume_from_checkpoint`, compared with an unbroken run."""

import json
import logging
import os
import signal

import pytest
import transformers
from transformers import TrainerCallback

from seekloader import StateError
from tests.integrations.hf_support import Scenarios, launch
from tests.integrations.trainer_support import (
    Examples,
    ExampleStream,
    assert_resumes,
    finish,
    make_trainer,
    resume,
    train,
)
from tests.support.data import flat

on_two, alone = Scenarios(2), Scenarios(1)


def pairs(result):
    return sorted(flat(result.steps.values()))


@on_two
def test_a_resume_is_bit_equal_from_any_step(tmp_path):
    whole = assert_resumes(tmp_path, (1, 2, 3, 4, 6, 8))
    assert [sorted(whole.rows[at : at + 24]) for at in (0, 24, 48)] == [list(range(24))] * 3
    assert whole.rows[:24] != whole.rows[24:48]
    assert resume(tmp_path, 9).steps == {}


@on_two
def test_a_resume_with_workers_accumulation_and_an_uneven_end(tmp_path):
    arguments = {"dataset": Examples(37), "accumulation": 2}
    whole = train(tmp_path, dataloader_num_workers=2, **arguments)
    assert (whole.max_steps, whole.epoch) == (9, 3)
    for start in (2, 3, 7):
        assert resume(tmp_path, start, **arguments) == whole.after(start)
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    assert resume(tmp_path, 4, **arguments, **workers) == whole.after(4)


def test_a_run_that_was_killed_ends_as_an_unbroken_one(tmp_path):
    class Kills(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 5 and args.process_index == 0:
                os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(AssertionError):  # the launcher's report
        launch(2, lambda: train(tmp_path, save_steps=2, callbacks=[Kills()]))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-4"]
    whole = launch(2, lambda: train(tmp_path / "whole", save_strategy="no"))
    resumed = launch(2, lambda: finish(make_trainer(tmp_path, save_steps=2), True))
    assert resumed == [result.after(4) for result in whole]


def test_a_resume_on_another_global_batch_repeats_and_loses_nothing(tmp_path):
    common = {"dataset": Examples(96), "num_train_epochs": 2, "eval_strategy": "epoch"}
    whole = launch(2, lambda: train(tmp_path, **common))[0]

    def check(world_size, layouts):
        for batch, accumulation in layouts:
            size = world_size * batch * accumulation
            for start in (5, 23):
                got = resume(tmp_path, start, batch=batch, accumulation=accumulation, **common)
                assert pairs(got) == pairs(whole.after(start))
                if accumulation == 1:
                    assert got.rows == whole.after(start).rows
                ends = [start + -(-(-start * 8 % 96) // size)]
                ends += [ends[0] + 96 // size] * (start < 12)
                assert got.evaluations == ends
                assert (max(got.steps), got.max_steps, got.epoch) == (ends[-1], ends[-1], 2)

    launch(1, check, 1, [(4, 1), (4, 3)])
    launch(2, check, 2, [(6, 1), (4, 2)])
    launch(4, check, 4, [(4, 1)])


@alone
def test_a_run_that_changed_its_batch_size_resumes_again(tmp_path):
    train(tmp_path, batch=5)
    changed = {"batch": 3, "accumulation": 2}
    second = resume(tmp_path, 2, save_strategy="steps", **changed)
    for start in (3, 5, 8):
        assert resume(tmp_path / "resumed", start, **changed) == second.after(start)
    assert pairs(resume(tmp_path / "resumed", 3, batch=7)) == pairs(second.after(3))


@alone
def test_a_rest_that_drop_last_drops_ends_its_epoch(tmp_path):
    common = {"dataloader_drop_last": True, "eval_strategy": "epoch", "num_train_epochs": 2}
    whole = train(tmp_path, **common)
    got = resume(tmp_path, 5, batch=8, **common)
    assert (got.rows, got.evaluations, got.max_steps) == (whole.rows[24:], [5, 8], 8)


@alone
def test_the_evaluation_at_an_epochs_end_runs_once(tmp_path):
    whole = train(tmp_path, eval_strategy="epoch")
    # The checkpoint of step 6 was saved before that evaluation.
    assert resume(tmp_path, 6, eval_strategy="epoch") == whole.after(6)._replace(
        evaluations=[6, 12, 18]
    )
    assert_resumes(tmp_path / "ends", (6, 12), eval_strategy="epoch", save_strategy="epoch")
    assert_resumes(tmp_path / "steps", (4, 6), eval_strategy="steps", eval_steps=2)


@alone
def test_max_steps_and_fractional_epochs(tmp_path):
    assert len(assert_resumes(tmp_path, (3, 12), max_steps=14).steps) == 14
    assert resume(tmp_path, 14, max_steps=14).steps == {}
    longer = train(tmp_path / "long", max_steps=30, save_strategy="no")
    got = resume(tmp_path, 3, max_steps=14, batch=8)
    assert list(got.steps) == list(range(4, 15))
    assert got.rows == longer.rows[12 : 12 + len(got.rows)]

    assert len(assert_resumes(tmp_path, (4, 7), num_train_epochs=1.5).steps) == 9
    assert resume(tmp_path, 7, num_train_epochs=1.5, batch=2).rows == longer.rows[28:36]
    assert resume(tmp_path, 9, num_train_epochs=2).rows == longer.rows[36:48]


@alone
def test_a_run_that_stopped_in_mid_epoch_goes_on_there(tmp_path):
    whole = train(tmp_path / "whole", save_strategy="no")
    train(tmp_path, max_steps=8, save_strategy="epoch")
    assert resume(tmp_path, 8).steps == whole.after(8).steps


@alone
def test_callbacks_that_end_an_epoch_or_skip_samples(tmp_path):
    class Ends(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    class Skips(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            train_dataloader.skip({2: 4, 4: 8}.get(state.global_step, 0))

    rows = train(tmp_path, save_strategy="no").rows
    assert assert_resumes(tmp_path, (1, 2, 3), callbacks=[Ends()]).rows == rows[:8] + rows[24:]
    assert_resumes(tmp_path, (2,), callbacks=[Ends()], save_strategy="epoch")
    skipped = train(tmp_path, callbacks=[Skips()])
    assert skipped.rows == rows[:8] + rows[12:20] + rows[28:]
    for start in (2, 4, 5):
        assert resume(tmp_path, start, callbacks=[Skips()])[:2] == skipped.after(start)[:2]


@alone
def test_a_checkpoint_inside_a_step_holds_the_place_before_it(tmp_path):
    whole = train(tmp_path / "whole", accumulation=2, save_strategy="no")
    for event in ("on_step_begin", "on_pre_optimizer_step", "on_step_end"):
        trainer = make_trainer(tmp_path, accumulation=2, enable_jit_checkpoint=True, save_steps=99)
        callbacks = trainer.callback_handler.callbacks
        manager = next(c.jit_manager for c in callbacks if hasattr(c, "jit_manager"))

        def ask(args, state, control, manager=manager, **_):
            manager.is_checkpoint_requested = state.global_step == 2

        callbacks.insert(0, type("Asks", (TrainerCallback,), {event: staticmethod(ask)})())
        trainer.train()
        assert resume(tmp_path, 2, accumulation=2).steps == whole.after(2).steps


@alone
def test_a_stock_checkpoint_resumes_at_an_epochs_end_in_our_order(tmp_path):
    ours = train(tmp_path / "ours")
    train(tmp_path, kind=transformers.Trainer)
    assert resume(tmp_path, 6).steps == ours.after(6).steps
    assert resume(tmp_path, 12, batch=8).rows == ours.rows[48:]
    assert resume(tmp_path, 8, ignore_data_skip=True).rows == ours.rows[24:64]

    # Stock Trainer carries our entry along, although it no longer holds.
    resume(tmp_path / "ours", 2, kind=transformers.Trainer, save_strategy="steps")
    with pytest.raises(StateError, match="holds no loader state"):
        resume(tmp_path / "ours" / "resumed", 4)


@on_two
def test_a_stock_epoch_is_finished_in_stocks_order(tmp_path):
    settings = (
        {},
        {"data_seed": 7, "accumulation": 2, "dataloader_drop_last": True},
        {"train_sampling_strategy": "sequential"},
        {"accelerator_config": {"split_batches": True}, "batch": 8},
    )
    for number, arguments in enumerate(settings):
        folder = tmp_path / str(number)
        arguments = {"dataset": Examples(32), "num_train_epochs": 2, **arguments}
        stock = train(folder, kind=transformers.Trainer, **arguments)
        last = stock.max_steps - 1
        assert resume(folder, last, **arguments).rows == stock.after(last).rows

    # On another batch size, and again from there. The next epoch is in our order.
    folder, arguments = tmp_path / "again", {"dataset": Examples(32), "num_train_epochs": 2}
    stock = train(folder, kind=transformers.Trainer, **arguments)
    got = resume(folder, 1, batch=2, save_strategy="steps", **arguments)
    assert got.rows == stock.rows[8:32] + resume(folder, 4, **arguments).rows
    assert resume(folder / "resumed", 3, batch=2, **arguments) == got.after(3)


@alone
def test_a_stock_epoch_whose_order_is_in_doubt_is_refused(tmp_path):
    class Reseeds(transformers.Trainer):
        def get_train_dataloader(self):
            transformers.set_seed(5)
            return super().get_train_dataloader()

    def refused(cause, saved, resumed):
        train(tmp_path, **{"kind": transformers.Trainer, "max_steps": 2, **saved})
        with pytest.raises(StateError, match=rf"middle of epoch 0.*{cause}.*ignore_data_skip=True"):
            resume(tmp_path, 2, **resumed)

    refused("seed=42", {"kind": Reseeds}, {})
    refused("use_seedable", {"accelerator_config": {"use_seedable_sampler": False}}, {})
    refused("both runs", {"train_sampling_strategy": "group_by_length"}, {})
    refused("both runs", {}, {"train_sampling_strategy": "sequential"})
    refused("do not fit 40 rows", {}, {"dataset": Examples(40)})
    (tmp_path / "checkpoint-2" / "training_args.bin").write_bytes(b"cut short")
    with pytest.raises(StateError, match="cannot be read"):
        resume(tmp_path, 2)


@alone
def test_a_callback_that_reads_the_loader_does_not_move_it(tmp_path):
    class Reads(TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **_):
            assert list(train_dataloader)

        on_epoch_begin = on_epoch_end = on_train_begin

    class ReadsAlways(Reads):
        on_step_end = Reads.on_train_begin

    for callback, dataset in ((ReadsAlways(), Examples(12)), (Reads(), ExampleStream(12))):
        arguments = {"dataset": dataset, "max_steps": 7}
        whole = train(tmp_path / "whole", save_strategy="no", **arguments)
        for saving, start in (("steps", 4), ("epoch", 3)):
            got = assert_resumes(
                tmp_path, (start,), callbacks=[callback], save_strategy=saving, **arguments
            )
            assert got.steps == whole.steps


@alone
def test_save_state_holds_the_place(tmp_path):
    whole = train(tmp_path / "whole", save_strategy="no")
    for step in (1, 7, 8):  # The first two are the only batch of their pass.
        folder = tmp_path / f"checkpoint-{step}"
        trainer = make_trainer(folder, max_steps=step, save_strategy="no")
        trainer.train()
        trainer.save_model()
        trainer.state.save_to_json(folder / "trainer_state.json")
        with pytest.raises(StateError, match="not by this Trainer"):
            resume(tmp_path, step)
        trainer.save_state()
        assert resume(tmp_path, step).steps == whole.after(step).steps


@alone
def test_a_checkpoint_of_other_data_is_refused_with_a_way_out(tmp_path):
    train(tmp_path)
    with pytest.raises(StateError, match=r"length 24.*length 28.*ignore_data_skip=True"):
        resume(tmp_path, 8, dataset=Examples(28))
    got = resume(tmp_path, 8, dataset=Examples(28), ignore_data_skip=True)
    assert sorted(got.rows) == sorted([*range(28)] * 2)

    path = tmp_path / "checkpoint-8" / "trainer_state.json"
    state = json.loads(path.read_text())
    state["stateful_callbacks"]["seekloader"]["stage"] = 1
    path.write_text(json.dumps(state))
    with pytest.raises(StateError, match="damaged"):
        resume(tmp_path, 8)


@pytest.mark.newest
@alone
def test_unordered_batches_resume_only_at_an_epochs_end(tmp_path):
    arguments = {"dataloader_in_order": False, "dataloader_num_workers": 1, "num_train_epochs": 2}
    with pytest.warns(UserWarning, match="dataloader_in_order=False"):
        whole = train(tmp_path, **arguments)
    assert pairs(resume(tmp_path, 6, **arguments)) == pairs(whole.after(6))
    with pytest.raises(StateError, match="dataloader_in_order=False"):
        resume(tmp_path, 3, **arguments)


@alone
def test_callback_states_are_restored_beside_ours(tmp_path, caplog):
    transformers.logging.enable_propagation()
    with caplog.at_level(logging.WARNING):
        assert_resumes(tmp_path, (2, 6), restore_callback_states_from_checkpoint=True)
    assert "seekloader" not in caplog.text


@alone
def test_one_trainer_can_train_again_and_find_its_last_checkpoint(tmp_path):
    whole = train(tmp_path / "whole", save_strategy="no")
    trainer = make_trainer(tmp_path, max_steps=4, auto_find_batch_size=True)
    trainer.train()
    trainer.args.max_steps = -1
    trainer.train(resume_from_checkpoint=True)
    assert trainer.callback_handler.callbacks[1].steps == whole.steps
    assert finish(trainer).steps == whole.steps


@alone
def test_a_released_checkpoint_still_resumes(tmp_path):
    train(tmp_path)
    path = tmp_path / "checkpoint-8" / "trainer_state.json"
    state = json.loads(path.read_text())
    loader = {
        "format": "seekloader",
        "version": 1,
        "order": "random",
        "size": 24,
        "seed": 42,
        "params": '{"num_samples":24,"replacement":false}',
        "epoch": 1,
        "position": 8,
        "step": 8,
        "history": '[[0,0,0,4,1,"pad",false,"block"]]',
        "extra": "null",
        "borrowed": "null",
        "ranks": "[]",
    }
    state["stateful_callbacks"]["seekloader"] = {
        "loader": loader,
        "global_step": 8,
        "epoch": 1,
        "updates": 2,
        "stage": "batches",
        "plan": [18, 4],
        "grouping": None,
    }
    path.write_text(json.dumps(state))
    rows = [11, 10, 5, 8, 23, 12, 14, 20, 13, 22, 9, 0, 15, 1, 7, 2, 19, 22, 8, 2]
    assert resume(tmp_path, 8).rows[:20] == rows
