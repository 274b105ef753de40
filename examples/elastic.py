"""A job that loses one of 3 ranks to SIGKILL, goes on with 2, and takes a new third.

python examples/elastic.py

The survivors never restart or read a checkpoint, and the global batch stays the same. So the job
ends with the weights of an unbroken run, up to rounding. The parent process stands in for whatever
tells a real job who its members are, such as torchft's lighthouse.
"""

import multiprocessing
import os
import signal
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from seekloader import DataLoader, Topology

EPOCHS, GLOBAL_BATCH, KILL_AT, JOIN_AT = 3, 24, 7, 26
TEAMS = {"start": "abc", "after the kill": "ac", "with a new rank": "acd"}


def build():
    torch.manual_seed(0)
    inputs = torch.randn(480, 8, dtype=torch.float64)
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(*layers).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    # A step counts only once it is committed, so one that fails comes again.
    loader = DataLoader(dataset, GLOBAL_BATCH, shuffle=True, seed=0, shard=True, auto_commit=False)
    return {"model": model, "optimizer": optimizer, "loader": loader}


def join(team, name, parts, folder):
    """Form a new process group, and bring all its members to the place of the first."""
    if dist.is_initialized():
        dist.destroy_process_group()
    rank, world_size = TEAMS[team].index(name), len(TEAMS[team])
    store = dist.FileStore(str(folder / team), world_size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(minutes=1)
    )
    parts["loader"].topology = Topology.from_group()
    parts["loader"].batch_size = GLOBAL_BATCH // world_size
    if team == "with a new rank":
        states = [{key: part.state_dict() for key, part in parts.items()}]
        dist.broadcast_object_list(states, src=0)
        if name == "d":
            for key, part in parts.items():
                part.load_state_dict(states[0][key])


def take_step(parts, x, y):
    model, optimizer = parts["model"], parts["optimizer"]
    optimizer.zero_grad()
    (((model(x) - y) ** 2).sum() / GLOBAL_BATCH).backward()
    if dist.is_initialized():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    optimizer.step()


def member(name, folder):
    parts = build()
    loader = parts["loader"]
    join("with a new rank" if name == "d" else "start", name, parts, folder)
    for _ in loader.epochs(EPOCHS):
        for x, y in loader:
            step = loader.last_batch.step
            if (name, step) == ("b", KILL_AT):
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                take_step(parts, x, y)
            except RuntimeError:
                print(f"{name}: a rank has died in step {step}", flush=True)
            else:
                loader.commit()
                if step == JOIN_AT:
                    join("with a new rank", name, parts, folder)
                continue
            join("after the kill", name, parts, folder)
    torch.save(parts["model"].state_dict(), folder / f"{name}.pt")
    dist.barrier()
    dist.destroy_process_group()


def unbroken():
    parts = build()
    for _ in parts["loader"].epochs(EPOCHS):
        for x, y in parts["loader"]:
            take_step(parts, x, y)
            parts["loader"].commit()
    return parts["model"].state_dict()


def main(folder, start_method="spawn"):
    """Returns the largest difference from an unbroken run's weights."""
    context = multiprocessing.get_context(start_method)
    members = {name: context.Process(target=member, args=(name, folder)) for name in "abcd"}
    try:
        for name in "abc":
            members[name].start()
        members["b"].join(120)
        members["d"].start()
        for name in "acd":
            members[name].join(120)
        codes = [process.exitcode for process in members.values()]
        assert codes == [0, -signal.SIGKILL, 0, 0], codes
    finally:
        for process in members.values():
            if process.is_alive():
                process.kill()
    expected, ends = unbroken(), [torch.load(folder / f"{name}.pt") for name in "acd"]
    return max((end[key] - expected[key]).abs().max().item() for end in ends for key in end)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(f"largest difference from an unbroken run: {main(Path(name)):.1e}")
