"""Real gloo ranks, forked from the test process so that imports are paid for once."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from seekloader import DataWarning
from seekloader.tools.audit.launch import free_port


def run_ranks(world_size, function, *args, group=True, timeout=180):
    """Call `function(rank, *args)` in each of `world_size` processes, and return the results.

    The processes have torchrun's variables and, with `group`, a default process group.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        processes = [
            context.Process(
                target=_rank, args=(rank, world_size, folder, port, group, function, args)
            )
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        try:
            _wait(processes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = [path.read_text() for path in sorted(folder.glob("*.error"))]
        assert not errors, "\n".join(errors)
        codes = [process.exitcode for process in processes]
        assert codes == [0] * world_size, f"exit codes {codes}; -9 means a timeout"
        return [pickle.loads((folder / f"{rank}.out").read_bytes()) for rank in range(world_size)]


def run_apart(function, *args):
    """Call `function(*args)` in a process of its own, with no launcher's variables."""

    def alone(rank):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
            del os.environ[name]
        return function(*args)

    return run_ranks(1, alone, group=False)[0]


def _wait(processes, timeout):
    deadline = time.monotonic() + timeout
    while alive := [p.sentinel for p in processes if p.is_alive()]:
        if time.monotonic() > deadline or any(process.exitcode for process in processes):
            return
        wait(alive, 0.2)


def _rank(rank, world_size, folder, port, group, function, args):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    try:
        if group:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{folder}/store",
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=120),
            )
        (folder / f"{rank}.out").write_bytes(pickle.dumps(function(rank, *args)))
        if group and dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)


def outcome(function, *args):
    """What the call returns, or its error. It may give no warning, and the ranks meet after it."""
    with warnings.catch_warnings(action="error", category=DataWarning):
        try:
            found = function(*args)
        except (RuntimeError, TimeoutError, ValueError) as error:
            found = error.with_traceback(None)
    dist.barrier()
    return found
