"""examples/token_files.py, stopped in each of its epochs."""

import runpy
from pathlib import Path

import torch

from tests.support.ranks import run_apart

EXAMPLE = Path(__file__).parents[2] / "examples" / "token_files.py"


def test_a_run_that_is_stopped_ends_with_the_unbroken_runs_weights(tmp_path):
    def run():
        train = runpy.run_path(str(EXAMPLE))["train"]
        (other := tmp_path / "other").mkdir()
        unbroken, log = train(other)
        for step in (12, 26, 33, None):
            model, rest = train(tmp_path, stop_at=step)
        pairs = zip(model.parameters(), unbroken.parameters(), strict=True)
        return all(torch.equal(*pair) for pair in pairs), log, rest

    is_equal, log, rest = run_apart(run)
    assert is_equal and rest == log[30:] and log[-1][0] < log[0][0] - 1
    rows = {context: sum(n for _, (n, own) in log if own == context) for context in (16, 32)}
    assert rows == {n: sum((size - 1) // n for size in (5000, 11000, 8000)) for n in (16, 32)}
