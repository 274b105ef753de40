"""Keeping the files of a release's checkpoints, and resuming from them on two ranks."""

import base64
import gc
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch.distributed as dist

from tests.golden.cases import Marked, MarkedContinues
from tests.golden.runs import quietly
from tests.support.ranks import run_ranks

CUTS = (2, 4, 5)
"""Steps after which a job saves: in the first epoch, on its last batch, and in the second."""


class Job(NamedTuple):
    train: Callable
    """Takes a checkpoint's folder or None, and returns each step's rows on this rank. A run from
    the start saves to the working folder."""
    folder: str = "{}"
    """Where the checkpoint of a step goes."""
    files: tuple = ("*",)
    """Those of its files that a resume of the data needs."""
    starts_alike: bool = True
    """See `Case.starts_alike`."""


def table():
    """Four steps of two rows on two ranks, with one row of padding."""
    return {"dataset": Marked(15), "batch_size": 2, "shuffle": True}


def own_streams():
    """Four steps, of which rank 1 has rows for three."""
    rank = dist.get_rank()
    return {"dataset": MarkedContinues(8 - 2 * rank, 50 * rank), "batch_size": 2, "shard": False}


def on_ranks(function):
    """Call `function()` on two ranks that share an empty working folder."""

    def on_rank(rank, folder):
        gc.freeze()  # Trainer collects garbage several times a run, over all that is imported.
        os.environ["ACCELERATE_USE_CPU"] = "true"
        os.chdir(folder)
        return function()

    with TemporaryDirectory() as folder:
        return run_ranks(2, on_rank, folder)


def pack(folder, patterns):
    paths = sorted(path for pattern in patterns for path in Path(folder).glob(pattern))
    return {p.name: base64.b64encode(zlib.compress(p.read_bytes(), 9)).decode() for p in paths}


def resume(job, cut, files):
    folder = Path("released", job.folder.format(cut))
    if dist.get_rank() == 0:
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_bytes(zlib.decompress(base64.b64decode(text)))
    dist.barrier()
    return quietly(job.train, folder)


def record(job):
    """Each rank's steps, and the files of each checkpoint, from which the rest must follow."""

    def run():
        steps = quietly(job.train, None)
        dist.barrier()
        return steps, {cut: pack(job.folder.format(cut), job.files) for cut in CUTS}

    (first, files), (second, _) = on_ranks(run)
    golden = {"steps": [first, second], "files": files}
    assert found(job, golden) == expected(golden)
    return golden


def found(job, golden):
    def run():
        resumes = [resume(job, cut, files) for cut, files in golden["files"].items()]
        return [quietly(job.train, None), *resumes]

    return on_ranks(run)


def expected(golden):
    return [[steps, *(steps[int(cut) :] for cut in golden["files"])] for steps in golden["steps"]]


def assert_released(jobs, goldens):
    for name, job in jobs.items():
        got, wanted = found(job, goldens[name]), expected(goldens[name])
        if not job.starts_alike:
            del got[1][0], wanted[1][0]
        assert got == wanted, f"{name}: {got} for {wanted}"
