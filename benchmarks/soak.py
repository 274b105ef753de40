"""Kill workers and whole jobs at random, change the layout in between, and check the result.

What the ranks trained on, up to each checkpoint, must be the order of an unbroken run, with intact
batches. Nothing may grow while a job runs, or be left when it has been killed. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import chain, count, islice, repeat, zip_longest
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from seekloader import DataLoader, RandomSampler

ROWS = 509
PATIENCE = 120  # seconds
ALLOWED_GROWTH = {"descriptors": 0, "processes": 0, "private MB": 16, "slabs of dead workers": 0}
MOST_SLABS = 32  # for each worker


class Blocks(torch.utils.data.Dataset):
    """From four rows on, a batch stays in shared memory. Smaller ones are copied out."""

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        time.sleep(0.001)  # so that most kills find the worker busy
        return torch.full((2**15,), index, dtype=torch.int32)


class Layout(NamedTuple):
    ranks: int
    batch_size: int
    workers: int
    persistent: bool


def train(rank, layout, seed, folder, checkpoint):
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create|DataLoader worker")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=layout.ranks)
    arguments = {"num_workers": layout.workers, "persistent_workers": layout.persistent}
    loader = DataLoader(Blocks(), layout.batch_size, True, seed=seed, **arguments)
    if checkpoint.exists():
        loader.load_state_dict(json.loads(checkpoint.read_text()))
    held = []
    with (folder / f"{rank}.log").open("a", buffering=1) as log:
        for batch in chain.from_iterable(repeat(loader)):
            _, step, indices, padding = loader.last_batch[:4]
            held = [*held[-5:], (batch, torch.tensor(indices)[:, None])]
            assert all((block[:, ::512] == rows).all() for block, rows in held), "a damaged batch"
            rows = batch[: len(batch) - padding, 0].tolist()
            print(json.dumps([step, rows, resources() if step % 4 == 0 else None]), file=log)
            try:
                dist.barrier()
            except RuntimeError:  # The other ranks have been killed first.
                signal.pause()
            if rank == 0 and step % 7 == 0:
                (folder / "next").write_text(json.dumps(loader.state_dict()))
                (folder / "next").replace(checkpoint)


def resources():
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    # Without a name, shared memory cannot outlive the processes that map it.
    assert not [line for line in maps if line[-1].startswith("/dev/shm/")], "named shared memory"
    memory, workers = psutil.Process().memory_info(), psutil.Process().children()
    slabs = Counter(int(line[5].split("-")[1]) for line in maps if "/memfd:seekloader" in line[-2])
    assert max(slabs.values(), default=0) <= MOST_SLABS, "too much shared memory"
    for worker in workers:
        del slabs[worker.pid]
    return {
        "descriptors": psutil.Process().num_fds(),
        "processes": len(workers),
        "private MB": (memory.rss - memory.shared) // 10**6,
        "slabs of dead workers": slabs.total(),
    }


def read_log(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


def members(groups):
    """The live processes of the ranks' process groups."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) in groups and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def run_job(layout, seed, folder, checkpoint, worker_kills, chance):
    """Start the ranks, kill some of their workers, then the ranks alone. Returns the growth."""
    start = multiprocessing.get_context("fork").Process
    arguments = (layout, seed, folder, checkpoint)
    ranks = [start(target=train, args=(rank, *arguments)) for rank in range(layout.ranks)]
    for rank in ranks:
        rank.start()
    groups, grown = [rank.pid for rank in ranks], Counter()

    def steps():
        assert all(rank.is_alive() for rank in ranks), "a rank has failed"
        return len(read_log(folder / "0.log"))

    def let_it_train():
        goal = steps() + chance.randint(8, 24)
        wait_until(lambda: steps() >= goal, "progress")

    def kill_a_worker(draw):
        workers = [pid for pid in members(groups) if pid not in groups]
        with suppress(IndexError, ProcessLookupError):  # Between epochs there may be none.
            os.kill(workers[int(draw * len(workers))], signal.SIGKILL)
            return True
        return False

    def settled():
        nonlocal grown
        grown = Counter()
        for rank in range(layout.ranks):
            grown |= Counter(growth(read_log(folder / f"{rank}.log"), layout))
        return grown <= Counter(ALLOWED_GROWTH)

    try:
        let_it_train()
        for draw in [chance.random() for _ in range(worker_kills)]:
            wait_until(lambda draw=draw: kill_a_worker(draw), "a worker")
            let_it_train()
        # A worker that is still starting holds a little more. A leak never settles.
        wait_until(settled, f"the growth in {layout} to settle")
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join()
    wait_until(lambda: not members(groups), "the workers to follow their ranks")
    return grown


def checkpointed_rows(logs, steps):
    """What the ranks trained on before step `steps`, in the global order."""
    parts = defaultdict(list)
    for step, rows, _ in chain(*logs):
        parts[step].append(rows)
    turns = (zip_longest(*parts[step]) for step in sorted(parts) if step < steps)
    return [row for turn in chain(*turns) for row in turn if row is not None]


def growth(log, layout):
    """From the first third of a rank's life to the last, while all its workers were there."""
    readings = [found for *_, found in log if found and found["processes"] >= layout.workers]
    third = max(len(readings) // 3, 1)
    ends = readings[:third], readings[-third:]
    lows = [{name: min(r[name] for r in end) for name in ALLOWED_GROWTH} for end in ends if end]
    return {name: lows[1][name] - lows[0][name] for name in ALLOWED_GROWTH} if lows else {}


def soak(kills, seed):
    """Raises AssertionError at the first fault, or returns what was done and measured."""
    chance, trained, done, grown = random.Random(seed), [], Counter(), Counter()
    with tempfile.TemporaryDirectory() as name:
        checkpoint = Path(name, "checkpoint.json")
        for job in count():
            if (left := kills - done.total()) == 0:
                break
            sizes = chance.randint(1, 3), chance.randint(1, 8), chance.randint(1, 3)
            layout = Layout(*sizes, persistent=job % 2 == 0)
            # The first job lives long, so that a leak for each dead worker would add up.
            worker_kills = min(chance.randint(0, 4) if job else kills // 3, left - 1)
            (folder := Path(name, str(job))).mkdir()
            grown |= run_job(layout, seed, folder, checkpoint, worker_kills, chance)
            done.update({"workers killed": worker_kills, "jobs killed": 1})
            logs = [read_log(folder / f"{rank}.log") for rank in range(layout.ranks)]
            state = json.loads(checkpoint.read_text())
            trained += checkpointed_rows(logs, state["step"])
            assert len(trained) == ROWS * state["epoch"] + state["position"], layout
            unbroken = chain.from_iterable(repeat(RandomSampler(range(ROWS), seed=seed)))
            assert trained == list(islice(unbroken, len(trained))), f"another order, in {layout}"
    most = {f"most growth in {name}": grown[name] for name in ALLOWED_GROWTH}
    return {**done, "samples in the unbroken order": len(trained), **most}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    for what, figure in soak(2 if args.tiny else args.kills, args.seed).items():
        print(f"{what}: {figure}")
