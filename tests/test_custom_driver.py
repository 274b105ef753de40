"""examples/custom_driver.py on real ranks, one of which is killed."""

import multiprocessing
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from seekloader import DataLoader
from tests.support.ranks import run_ranks
from tests.support.shards import stream_of

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "custom_driver.py")
DATA = {
    "table": lambda: {"dataset": range(48), "shuffle": True},
    "sharded": lambda: {"dataset": stream_of([8] * 6, lanes=6)},
}


def train(rank, kind, path, killed_at=None):
    """The rows of all ranks in each step."""
    steps, ranks = [], dist.get_world_size()
    workers = {} if killed_at else {"num_workers": 1, "persistent_workers": True}
    loader = DataLoader(**DATA[kind](), batch_size=6 // ranks, **workers)

    def train_step(batch):
        steps.append(sorted(loader.gather(batch).tolist()))
        if (rank, len(steps)) == (1, killed_at):
            os.kill(os.getpid(), signal.SIGKILL)

    runpy.run_path(EXAMPLE)["fit"](loader, train_step, path, epochs=2)
    assert not multiprocessing.active_children()
    return steps


@pytest.mark.parametrize("kind", DATA)
def test_a_killed_run_goes_on_with_the_step_that_it_lost_on_other_ranks(tmp_path, kind):
    whole = run_ranks(2, train, kind, tmp_path / "unbroken.pt")[0]
    assert len({row for step in whole[8:] for row in step}) == 48
    with pytest.raises(AssertionError):
        run_ranks(2, train, kind, tmp_path / "killed.pt", 11)
    assert run_ranks(3, train, kind, tmp_path / "killed.pt") == [whole[10:]] * 3


def test_it_runs_as_a_script(tmp_path):
    def script(rank):
        sys.argv = [EXAMPLE, str(tmp_path / "loader.pt")]
        runpy.run_path(EXAMPLE, run_name="__main__")

    run_ranks(2, script, group=False)
    assert torch.load(tmp_path / "loader.pt")["step"] == 12
