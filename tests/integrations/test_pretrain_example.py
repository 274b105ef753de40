"""examples/pretrain.py, which kills its own ranks and resumes on more."""

import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain.py"


def test_a_run_killed_on_two_ranks_ends_on_three_with_the_unbroken_runs_weights(tmp_path):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(tmp_path)

    command = [sys.executable, EXAMPLE, tmp_path, "--tokenizer", tmp_path, "--steps", "12"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "broken: 3 ranks, from step 5" in done.stdout and "DataWarning" not in done.stderr
    assert done.stdout.count("packs {'code': 36, 'prose': 108}") == 2
    broken, unbroken = (torch.load(tmp_path / f"{name}.pt") for name in ("broken", "unbroken"))
    torch.testing.assert_close(broken["model"], unbroken["model"], rtol=0, atol=1e-5)
