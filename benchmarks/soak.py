"""Kill workers and whole jobs at random, change the layout in between, and check the result.

Three runs take turns: a plain one, one that commits single rows, and one over a sharded stream.
Within a job too, the batch size changes, and ranks leave and join again from another's state.
What each trained on, up to each checkpoint, must be what an unbroken run gives, with intact
batches. Nothing may grow while a job runs, or be left when it has been killed. Linux only.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter, deque
from contextlib import contextmanager, suppress
from itertools import chain, count, cycle, islice, repeat, zip_longest
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from seekloader import DataLoader, RandomSampler, ShardedStream

ROWS, SAVE_EVERY, CHANGE_EVERY, EPOCHS = 509, 7, 11, 10**9
PATIENCE = 120  # seconds
ALLOWED_GROWTH = {"descriptors": 0, "processes": 0, "private MB": 16, "slabs of dead workers": 0}
MOST_SLABS = 32  # for each worker
MOST_AHEAD = 16  # batches, for each worker


def block(index):
    """From four rows on, a batch stays in shared memory. Smaller ones are copied out."""
    time.sleep(0.001)  # so that most kills find the worker busy
    return torch.full((2**15,), index, dtype=torch.int32)


class Blocks(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return block(index)


class Plain:
    """Each batch is trained on as it comes."""

    regroups = True

    def __init__(self, seed):
        self.seed = seed

    def loader(self, batch_size, **arguments):
        return DataLoader(Blocks(), batch_size, True, seed=self.seed, **arguments)

    def train(self, loader, rows):
        """Take a batch's rows, and return those that are trained on now."""
        return rows

    def forget_open_steps(self):
        pass

    def check(self, trained, state):
        assert len(trained) == ROWS * state["epoch"] + state["position"]
        unbroken = chain.from_iterable(repeat(RandomSampler(range(ROWS), seed=self.seed)))
        assert trained == list(islice(unbroken, len(trained))), "another order"


class Rollouts(Plain):
    """Single rows are committed in any order, and differently on each rank."""

    regroups = False  # No rank knows what another has open.

    def loader(self, batch_size, **arguments):
        self.flying, self.chance = [], random.Random(os.getpid())
        return super().loader(batch_size, auto_commit=False, **arguments)

    def train(self, loader, rows):
        self.flying += [(loader.last_batch.step, place, row) for place, row in enumerate(rows)]
        self.chance.shuffle(self.flying)
        self.flying, finished = self.flying[:10], self.flying[10:]
        for step, place, _ in finished:
            loader.commit(step, [place])
        return [row for _, _, row in finished]

    def check(self, trained, state):
        rest = RandomSampler(range(ROWS), seed=self.seed)
        rest.load_state_dict(state)
        whole = Counter(dict.fromkeys(range(ROWS), state["epoch"] + 1))
        assert Counter(chain(trained, rest)) == whole, "rows lost or repeated"


class Shards(Plain):
    """An endless sharded stream, trained on and committed two steps behind the loader."""

    def stream(self, transform):
        shards = [range(start, min(start + 23, ROWS)) for start in range(0, ROWS, 23)]
        return ShardedStream(shards, list, transform=transform, window=8, lanes=6, endless=True)

    def loader(self, batch_size, **arguments):
        self.waiting, stream = deque(), self.stream(block)
        return DataLoader(stream, batch_size, seed=self.seed, auto_commit=False, **arguments)

    def train(self, loader, rows):
        self.waiting.append(rows)
        if len(self.waiting) <= 2:
            return []
        loader.commit()
        return self.waiting.popleft()

    def forget_open_steps(self):
        self.waiting.clear()

    def check(self, trained, state):
        assert len(trained) == state["position"]
        # The ranks get a step's samples lane by lane, so the order within a step may differ.
        unbroken = DataLoader(self.stream(None), len(trained), seed=self.seed, collate_fn=list)
        assert Counter(trained) == Counter(next(iter(unbroken))), "other samples"


class Layout(NamedTuple):
    ranks: int
    batch_size: int
    workers: int
    persistent: bool


def train(rank, layout, run, folder, checkpoint):
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    warnings.filterwarnings(
        "ignore", "This DataLoader will create|DataLoader worker|This state lacks"
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=layout.ranks)
    arguments = {"num_workers": layout.workers, "persistent_workers": layout.persistent}
    loader = run.loader(layout.batch_size, shard=True, **arguments)
    if checkpoint.exists():
        loader.load_state_dict(json.loads(checkpoint.read_text())["loader"])
    sizes = range(1, layout.ranks + 1)
    groups, ranks = {size: dist.new_group(range(size)) for size in sizes}, layout.ranks
    held, batches, chance = [], batches_of(loader), random.Random(str(folder))
    with (folder / f"{rank}.log").open("a", buffering=1) as log:
        for line in count(1):
            rows = []
            if rank < ranks:
                held = [*held[-5:], (batch := next(batches), batch[:, :1].clone())]
                assert all((one[:, ::512] == first).all() for one, first in held), "a damaged batch"
                rows, last = batch[:, 0].tolist(), loader.last_batch
                assert isinstance(run, Shards) or rows == last.indices, "other rows than were named"
                rows = run.train(loader, rows[: len(rows) - last.padding])
            measures = rank < ranks and line % 4 == 1
            print(json.dumps([rows, resources() if measures else None]), file=log)
            with until_killed():
                dist.barrier()
                state = None if line % SAVE_EVERY or rank >= ranks else loader.gather_state()
            if rank == 0 and state is not None:
                (folder / "next").write_text(json.dumps({"loader": state, "lines": line}))
                (folder / "next").replace(checkpoint)
            if line % CHANGE_EVERY:
                continue
            before, size = ranks, chance.randint(1, 8)
            if run.regroups and chance.random() < 0.5:
                ranks = chance.choice(sizes)
                run.forget_open_steps()
                if rank < ranks:
                    loader.topology = groups[ranks]
                state = [loader.state_dict() if rank == 0 else None]
                with until_killed():
                    dist.broadcast_object_list(state)
                if before <= rank < ranks:
                    batches.close()
                    loader.load_state_dict(state[0])
                    batches = batches_of(loader)
            if rank < ranks:
                loader.batch_size = size


def batches_of(loader):
    return (batch for _ in loader.epochs(EPOCHS) for batch in loader)


@contextmanager
def until_killed():
    try:
        yield
    except RuntimeError:  # The other ranks have been killed first.
        signal.pause()


def resources():
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    # Without a name, shared memory cannot outlive the processes that map it.
    assert not [line for line in maps if line[-1].startswith("/dev/shm/")], "named shared memory"
    # glibc keeps freed heap for later, which is no leak. What is still in use cannot be trimmed.
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    memory, workers = psutil.Process().memory_info(), children(os.getpid())
    slabs = Counter(int(line[5].split("-")[1]) for line in maps if "/memfd:seekloader" in line[-2])
    assert max(slabs.values(), default=0) <= MOST_SLABS, "too much shared memory"
    for worker in workers:
        del slabs[worker]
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


def children(pid):
    """Unlike psutil's, it does not look at every process of the machine."""
    found = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # The thread has ended.
            found += map(int, (thread / "children").read_text().split())
    return found


def members(groups):
    """The live processes of the ranks' process groups."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) in groups and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def run_job(layout, run, folder, checkpoint, worker_kills, chance):
    """Start the ranks, kill some of their workers, then the ranks alone. Returns the growth."""
    start = multiprocessing.get_context("fork").Process
    arguments = (layout, run, folder, checkpoint)
    ranks = [start(target=train, args=(rank, *arguments)) for rank in range(layout.ranks)]
    for rank in ranks:
        rank.start()
    groups, grown = [rank.pid for rank in ranks], Counter()

    def steps():
        assert all(rank.is_alive() for rank in ranks), "a rank has failed"
        log = folder / "0.log"
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def let_it_train():
        goal = max(steps(), SAVE_EVERY) + chance.randint(4, 16)
        wait_until(lambda: steps() >= goal, "progress")

    def kill_a_worker(draw):
        workers = [worker for rank in groups for worker in children(rank)]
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
        cleared = deque([0, 0], 2)
        for draw in [chance.random() for _ in range(worker_kills)]:
            # A batch that costs three workers is an error, so no batch may see three kills.
            wait_until(lambda: steps() >= cleared[0], "the batches fetched ahead")
            wait_until(lambda draw=draw: kill_a_worker(draw), "a worker")
            cleared.append(steps() + MOST_AHEAD * layout.workers + 2)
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


def checkpointed_rows(logs, lines):
    """What the ranks trained on in their first `lines` steps, in the global order."""
    steps = islice(zip(*logs, strict=False), lines)
    turns = (zip_longest(*(rows for rows, _ in step)) for step in steps)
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
    chance, done, grown = random.Random(seed), Counter(), Counter()
    runs = [Plain(seed), Rollouts(seed), Shards(seed)]
    trained = {run: [] for run in runs}
    with tempfile.TemporaryDirectory() as name:
        for job, run in enumerate(cycle(runs)):
            if (left := kills - done.total()) == 0:
                break
            sizes = chance.randint(1, 3), chance.randint(1, 8), chance.randint(1, 3)
            layout = Layout(*sizes, persistent=job % 2 == 0)
            # Each run's first job lives long, so that a leak for each dead worker would add up.
            worker_kills = min(chance.randint(0, 4) if trained[run] else kills // 6, left - 1)
            (folder := Path(name, str(job))).mkdir()
            checkpoint = Path(name, f"{type(run).__name__}.json")
            grown |= run_job(layout, run, folder, checkpoint, worker_kills, chance)
            done.update({"workers killed": worker_kills, "jobs killed": 1})
            logs = [read_log(folder / f"{rank}.log") for rank in range(layout.ranks)]
            saved = json.loads(checkpoint.read_text())
            trained[run] += checkpointed_rows(logs, saved["lines"])
            try:
                run.check(trained[run], saved["loader"])
            except AssertionError as error:
                error.add_note(f"in job {job}, {type(run).__name__} on {layout}")
                raise
    most = {f"most growth in {name}": grown[name] for name in ALLOWED_GROWTH}
    plain, rollouts, shards = map(len, trained.values())
    samples = {"samples in the unbroken order": plain + shards, "of them from shards": shards}
    return {**done, **samples, "rows committed in any order": rollouts, **most}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    for what, figure in soak(2 if args.tiny else args.kills, args.seed).items():
        print(f"{what}: {figure}")
