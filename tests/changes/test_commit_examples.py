"""The examples of `commit`, really killed and started again."""

import json
import multiprocessing
import os
import runpy
import signal
from collections import Counter
from itertools import count
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.states import fields

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, path, sabotage=None):
    def job():
        main = runpy.run_path(str(EXAMPLES / name))["main"]
        if sabotage is not None:
            sabotage(main.__globals__)
        main(path)

    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == (0 if sabotage is None else -signal.SIGKILL)


def dying_at(call, function=lambda *_: None):
    calls = count(1)

    def wrapped(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    return wrapped


def test_a_prefetching_thread_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    for step in (13, 17):  # The second checkpoint is at an epoch's end, with the thread past it.
        run(
            "prefetch_thread.py",
            tmp_path / "killed.pt",
            lambda _, step=step: register_optimizer_step_post_hook(dying_at(step)),
        )
    assert torch.load(tmp_path / "killed.pt")["loader"]["step"] == 25
    run("prefetch_thread.py", tmp_path / "killed.pt")
    run("prefetch_thread.py", tmp_path / "unbroken.pt")
    killed, unbroken = (torch.load(tmp_path / f"{name}.pt") for name in ("killed", "unbroken"))
    assert killed["loader"] == unbroken["loader"]
    assert killed["loader"]["step"] == 75
    torch.testing.assert_close(killed["model"], unbroken["model"], rtol=0, atol=0)


def test_a_pool_of_rollouts_trains_on_every_prompt_once_an_epoch(tmp_path):
    path = tmp_path / "checkpoint.json"
    for call in (57, 14, 131, 195):  # The last kill comes when only rollouts in flight are left.
        run(
            "rollout_pool.py",
            path,
            lambda names, call=call: names.update(learn=dying_at(call, names["learn"])),
        )
        assert "backlogs" in fields(json.loads(path.read_text())["loader"])
    run("rollout_pool.py", path)
    trained = Counter(json.loads(path.read_text())["trained"])
    assert trained == {f"prompt {number}": 2 for number in range(200)}
