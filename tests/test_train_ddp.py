"""examples/train_ddp.py under torchrun, with a rank that is really killed."""

import runpy
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.ranks import free_port, run_ranks

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_ddp.py"

# Runs the example unchanged. In the first attempt, rank 1 gets SIGKILL in its 28th step.
SABOTEUR = f"""
import itertools, os, runpy, signal
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)

def die(*_):
    if next(steps) == 28 and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (
        "1", "0"
    ):
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(die)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def test_a_restarted_job_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    (tmp_path / "saboteur.py").write_text(SABOTEUR)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", "saboteur.py", "killed.pt"),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "starting at epoch 1, position 120" in done.stdout

    main = runpy.run_path(str(EXAMPLE))["main"]
    run_ranks(2, lambda rank: main(tmp_path / "unbroken.pt"), group=False)
    killed, unbroken = (torch.load(tmp_path / f"{name}.pt") for name in ("killed", "unbroken"))
    assert killed["loader"] == unbroken["loader"]
    assert killed["loader"]["step"] == 60
    torch.testing.assert_close(killed["model"], unbroken["model"], rtol=0, atol=0)
