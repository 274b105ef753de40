"""Each example stops on two ranks, and finishes on one as an unbroken run does."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations.lightning import harness  # noqa: F401  (so that the ranks need not import)
from tests.support.ranks import run_apart, run_ranks

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(name, *arguments):
    sys.argv = [name, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize(
    ("name", "stop", "alone", "file", "key"),
    [
        ("train_lightning.py", "--max-steps", ["--batch-size=24"], "/latest.ckpt", "state_dict"),
        ("train_fabric.py", "--stop-at", [], "", "model"),
    ],
)
def test_the_example_resumes_on_fewer_ranks(name, stop, alone, file, key):
    run_ranks(2, lambda rank: run(name, "broken", "--devices=2", f"{stop}=25"))
    assert "starting at epoch 1, position 120" in run_apart(run, name, "broken", *alone)
    run_apart(run, name, "unbroken", *alone)
    resumed, unbroken = (torch.load(start + file)[key] for start in ("broken", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=1e-4, rtol=0)
