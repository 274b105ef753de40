"""examples/train_fsdp.py, really killed and resumed on other meshes."""

import os
import runpy
import signal
import warnings
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Each rank would import it for itself.
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.optim.optimizer import register_optimizer_step_post_hook

from seekloader import DataWarning
from tests.support.ranks import run_apart, run_ranks

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_fsdp.py"


def die(folder):
    (folder / "killed").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def die_inside_save(rank, folder):
    """Rank 1 has written its part of step 10, and the checkpoint is not yet whole."""
    write = dcp.FileSystemWriter.write_data

    def write_and_die(writer, *arguments):
        written = write(writer, *arguments)
        return die(folder) if rank == 1 and str(writer.path).endswith("010") else written

    dcp.FileSystemWriter.write_data = write_and_die


def die_inside_step(rank, folder):
    """In the first step that finds the checkpoint of step 10, or else in that of step 15."""

    def after_step(*_):
        if rank == 3 and any(folder.glob("step-*1?/.metadata")):
            die(folder)

    register_optimizer_step_post_hook(after_step)


def test_a_job_that_is_killed_on_two_meshes_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"

    def job(rank, folder, tp=1, sabotage=None):
        warnings.simplefilter("error", DataWarning)  # as for a past that is read again
        if sabotage:
            sabotage(rank, folder)
        example["main"](folder, tp)

    def latest_after_kill(processes, *arguments):
        with pytest.raises(AssertionError) as failure:
            run_ranks(processes, job, killed, *arguments, group=False)
        assert (killed / "killed").exists(), failure.value
        (killed / "killed").unlink()
        return int(example["whole_checkpoints"](killed)[-1].name.removeprefix("step-"))

    def last_checkpoint(folder):
        (path,) = example["whole_checkpoints"](folder)
        dcp_to_torch_save(path, tmp_path / "whole.pt")
        return torch.load(tmp_path / "whole.pt")

    assert latest_after_kill(2, 1, die_inside_save) == 5
    assert any((killed / "step-00000010").iterdir())
    assert latest_after_kill(4, 2, die_inside_step) in (10, 15)
    run_ranks(3, job, killed, group=False)
    run_ranks(2, job, unbroken, group=False)
    found, wanted = run_apart(lambda: [last_checkpoint(killed), last_checkpoint(unbroken)])
    assert found["loader"]["step"] == wanted["loader"]["step"] == 20
    for part in (lambda s: s["model"], lambda s: s["optimizer"]["state"]):
        torch.testing.assert_close(
            *(part(s["weights"]) for s in (found, wanted)), rtol=0, atol=1e-12
        )
