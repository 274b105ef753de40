"""examples/remote_data.py, killed while reads are in flight, against a server that fails."""

import itertools
import multiprocessing
import os
import runpy
import signal
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.ranks import run_apart

EXAMPLE = Path(__file__).parents[1] / "examples" / "remote_data.py"


def run(folder, fails_every, killed_at=None):
    """The rows that the server was asked for, and gave."""
    example, steps, served = runpy.run_path(str(EXAMPLE)), itertools.count(1), []

    def die(*_):
        if next(steps) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def file_of(row):
        served.append(row)
        return example["jpeg"](row)

    torch.set_num_threads(1)
    register_optimizer_step_post_hook(die)
    with example["serving"](file_of, 0.01, fails_every) as address:
        example["train"](address, folder)
    return served


def test_a_killed_run_ends_with_the_weights_of_one_whose_server_never_failed(tmp_path, capfd):
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    process = multiprocessing.get_context("fork").Process(target=run, args=(killed, 7, 7))
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    served = run_apart(lambda: run(killed, 7))
    assert "starting at epoch 0, position 80" in capfd.readouterr().out
    assert 0 < len(served) <= 256 - 7 * 16  # The rest, and the second epoch, come from the cache.

    assert sorted(run_apart(lambda: run(unbroken, 10**9))) == list(range(256))
    ours, theirs = (torch.load(folder / "checkpoint.pt") for folder in (killed, unbroken))
    assert ours["loader"] == theirs["loader"]
    assert ours["loader"]["step"] == 32
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
