"""examples/train_transformers.py, which downloads DistilGPT2."""

import json
import re
import shutil

from tests.integrations.hf_support import run_example


def test_the_example_learns_and_resumes_on_another_batch_size(tmp_path):
    output = run_example(1, "train_transformers.py", tmp_path, "--stop-after", 3)
    output += run_example(1, "train_transformers.py", tmp_path, "--batch-size", 16)
    state = json.loads((tmp_path / "checkpoint-5" / "trainer_state.json").read_text())
    shutil.rmtree(tmp_path)  # 400 MB
    steps = [json.loads(rows) for rows in re.findall(r"step \d+: rows (.*)", output)]
    assert [len(rows) for rows in steps] == [8, 8, 8, 16, 16]
    assert sorted(row for rows in steps for row in rows) == list(range(56))
    losses = [entry["loss"] for entry in state["log_history"]]
    assert losses[-1] < 0.8 * losses[0]
