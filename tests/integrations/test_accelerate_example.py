"""examples/train_accelerate.py, stopped and resumed on another number of processes."""

from tests.integrations.hf_support import run_example


def test_the_example_resumes_on_more_processes(tmp_path):
    whole = run_example(1, "train_accelerate.py", tmp_path / "whole").splitlines()
    run_example(1, "train_accelerate.py", tmp_path, "--stop-after", 27)
    resumed = run_example(2, "train_accelerate.py", tmp_path).splitlines()
    assert resumed == ["starting at epoch 1, position 120", *whole[2:]]
    assert whole[-1].startswith("epoch 2: loss 0.")
    assert whole[-1].endswith("on 101 rows")
