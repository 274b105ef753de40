"""Workers that die or hang are replaced, and no worker outlives its job."""

import multiprocessing
import os
import signal
import socket
import time
import warnings

import psutil
import pytest
import torch

from seekloader import DataLoader
from seekloader.workers.channel import Channel
from seekloader.workers.pool import ATTEMPTS
from tests.support.data import Noisy, Rows, flat, take
from tests.support.ranks import run_apart
from tests.workers.test_workers import Process, eventually

FAULTS = {
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by signal 9"),
    "exit": (lambda: os._exit(3), "exited with code 3"),
    "hang": (lambda: time.sleep(600), "timed out after 1 seconds"),
    "stop": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "timed out after 1 seconds"),
}


class Faulty(Noisy):
    """Row 13 brings its worker down the first `times` times."""

    def __init__(self, fault, times=1):
        super().__init__(40)
        self.fault, self.left = fault, multiprocessing.RawValue("i", times)

    def __getitem__(self, index):
        if index == 13 and self.left.value:
            self.left.value -= 1
            self.fault()
        return super().__getitem__(index)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("name", FAULTS)
def test_the_batch_is_fetched_again_and_arrives_in_order(name):
    fault, words = FAULTS[name]
    loader = DataLoader(Faulty(fault), 4, seed=0, num_workers=2, timeout=int("timed" in words))
    with pytest.warns(UserWarning, match=f"{words}.*step 3 is fetched again"):
        assert take(loader) == take(DataLoader(Noisy(40), 4, seed=0))


def test_out_of_order_loading_loses_nothing_either():
    loader = DataLoader(
        Faulty(FAULTS["hang"][0]), 4, seed=0, num_workers=2, timeout=1, in_order=False
    )
    with pytest.warns(UserWarning, match="timed out"):
        assert sorted(take(loader)) == take(DataLoader(Noisy(40), 4, seed=0))


@pytest.mark.filterwarnings("ignore:DataLoader worker")
@pytest.mark.parametrize("name", ["kill", "hang"])
def test_a_repeat_names_its_rows_and_step_after_the_batches_before_it(name):
    fault, words = FAULTS[name]
    dataset = Faulty(fault, ATTEMPTS)
    loader = DataLoader(dataset, 4, seed=0, num_workers=2, timeout=int("timed" in words))
    found = []
    with pytest.raises(RuntimeError, match=rf"{words}.*indices \[12, 13, 14, 15\] at step 3"):
        found.extend(batch.tolist() for batch in loader)
    assert (loader.position, dataset.left.value) == (12, 0)
    assert found + take(loader) == take(DataLoader(Noisy(40), 4, seed=0))


def test_time_spent_training_does_not_count_against_the_timeout():
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "This DataLoader will create")
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # by pytest-xdist
        batches = iter(DataLoader(Faulty(lambda: time.sleep(1.2)), 13, num_workers=1, timeout=1))
        next(batches)
        time.sleep(1.3)
        assert len(list(batches)) == 3


def test_a_death_does_not_interrupt_the_training_step():
    loader = DataLoader(Process(30), num_workers=2, persistent_workers=True)
    rows = []
    with pytest.warns(UserWarning, match="killed by signal 9"):
        for step, pid in enumerate(loader):
            rows += loader.last_batch.indices
            if step == 0:
                os.kill(pid.item(), signal.SIGKILL)
                eventually(lambda: gone(pid.item()))  # noqa: B023
                time.sleep(0.05)  # Torch's SIGCHLD handler would raise here.
    assert rows == list(range(30))


def test_ctrl_c_is_left_to_the_main_process():
    loader = DataLoader(Process(30), num_workers=1, persistent_workers=True)
    (pid,) = set(flat(take(loader)))
    os.kill(pid, signal.SIGINT)
    assert set(flat(take(loader))) == {pid}


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_workers_that_cannot_start_are_given_up():
    loader = DataLoader(Rows(8), num_workers=2, worker_init_fn=lambda _: os._exit(1))
    with pytest.raises(RuntimeError, match=r"exited with code 1.*at step 0"):
        list(loader)


def test_a_replacement_does_not_repeat_unseeded_noise():
    with pytest.warns(UserWarning, match="replaced"):
        rows = flat(take(DataLoader(Faulty(FAULTS["kill"][0]), 2, num_workers=1, rng=None)))
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [40] * 4


def test_half_a_message_never_blocks_the_reader():
    ours, theirs = socket.socketpair()
    channel = Channel(ours, blocking=False)
    theirs.sendall((1).to_bytes(8, "little") + b"a" + (100).to_bytes(8, "little") + b"half")
    assert channel.receive() == [b"a"]
    assert channel.receive() == []
    theirs.close()
    with pytest.raises(EOFError):
        channel.receive()
    channel.close()


class Stuck(Rows):
    def __getitem__(self, index):
        if index == 2:
            time.sleep(600)
        return torch.full((2**18,), os.getpid())


def test_workers_end_when_their_job_is_killed_even_if_stuck():
    def job(report):
        batches = iter(DataLoader(Stuck(50), num_workers=2))
        report.send([int(next(batches)[0, 0]) for _ in range(2)])
        os.kill(os.getpid(), signal.SIGKILL)

    def watch():
        listen, report = multiprocessing.Pipe(duplex=False)
        multiprocessing.get_context("fork").Process(target=job, args=(report,)).start()
        pids = listen.recv()
        assert len(set(pids)) == 2
        eventually(lambda: all(map(gone, pids)))

    run_apart(watch)
