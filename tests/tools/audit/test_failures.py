"""Factories that raise, die or hang, and bad arguments."""

import os
import subprocess
import sys
import time

import psutil
import pytest
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils import data

from seekloader import check_loader
from tests.support.data import Rows
from tests.support.ranks import run_apart, run_ranks


def note_process(folder, pid=None):
    (folder / str(pid or os.getpid())).touch()


def still_running(folder):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(path.name) for path in folder.iterdir() if path.name.isdigit()]
    assert pids
    deadline = time.monotonic() + 20  # A killed process takes a moment to go.
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(alive, pids))


def test_a_factory_that_raises_on_one_rank(tmp_path):
    def make():
        note_process(tmp_path)
        if dist.get_rank() == 1:
            raise FileNotFoundError("no such shard")
        dist.barrier()

    with pytest.raises(
        RuntimeError, match=r"Rank 1 .* the factory: FileNotFoundError: no such"
    ) as e:
        check_loader(make)
    assert "test_failures.py" in str(e.value)
    assert not still_running(tmp_path)


def test_a_factory_that_dies():
    def make():
        print("last words")
        os._exit(7)

    with pytest.raises(RuntimeError, match=r"(?s)exited with status 7.*last words"):
        check_loader(make, ranks=1)


def test_a_hang_leaves_no_rank_worker_or_subprocess(tmp_path):
    class Stuck(Rows):
        def __getitem__(self, index):
            note_process(tmp_path)
            time.sleep(600)

    def make():
        note_process(tmp_path)
        note_process(tmp_path, subprocess.Popen(["sleep", "600"]).pid)
        return data.DataLoader(Stuck(8), num_workers=1)

    with pytest.raises(RuntimeError, match="reading epoch 0: it hangs"):
        check_loader(make, timeout=4)
    assert len(list(tmp_path.iterdir())) == 6
    assert not still_running(tmp_path)


def test_ranks_end_when_the_check_is_killed(tmp_path):
    (tmp_path / "hangs.py").write_text(
        "import os, time\n"
        "def make():\n"
        "    open(str(os.getpid()), 'w').close()\n"
        "    time.sleep(600)\n"
    )
    command = [sys.executable, "-m", "seekloader", "check", "hangs:make"]
    with subprocess.Popen(command, cwd=tmp_path) as check:
        while len(list(tmp_path.glob("[0-9]*"))) < 2 and check.poll() is None:
            time.sleep(0.05)
        check.kill()
    assert not still_running(tmp_path)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.DataLoader(Stream()), "--key"),
        (lambda: None, "must return one loader"),
        (lambda: data.DataLoader(Rows(0)), "no batch"),
    ],
)
def test_what_cannot_be_checked(make, message):
    with pytest.raises(RuntimeError, match=message):
        check_loader(make, ranks=1)


@pytest.mark.parametrize(
    "options", [{"ranks": 0}, {"resume_ranks": 999}, {"max_steps": 0}, {"timeout": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        check_loader(list, **options)


def test_a_loader_in_place_of_a_factory():
    with pytest.raises(TypeError, match="not the loader"):
        check_loader(data.DataLoader(Rows(4)))


def test_an_accelerator_of_an_earlier_test_does_not_leak_into_the_ranks():
    def make():
        dist.init_process_group("nccl")
        return Accelerator().prepare(data.DataLoader(Rows(32), 4))

    def after_another_test():
        assert Accelerator(cpu=True).num_processes == 1
        return check_loader(make).ok

    assert run_apart(after_another_test)


def unsharded():
    return data.DataLoader(Rows(8), 4)


def test_from_inside_a_process_group_ranks_are_spawned():
    def inside(rank):
        with pytest.raises(TypeError, match="module-level"):
            check_loader(lambda: None)
        return [finding.kind for finding in check_loader(unsharded).findings]

    assert run_ranks(1, inside) == [["duplicated"]]
