"""FSDP2 training that saves in the background, and may come back on another device mesh.

torchrun --nproc-per-node 2 examples/train_fsdp.py checkpoints         # Kill it, and then:
torchrun --nproc-per-node 4 examples/train_fsdp.py checkpoints --tp 2
"""

import argparse
import shutil
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from seekloader import DataLoader, GatheredState, ShardedStream

STEPS, GLOBAL_BATCH, SAVE_EVERY = 20, 24, 5


def read(shard):
    generator = torch.Generator().manual_seed(shard)
    for x in torch.randn(10 + shard % 7, 8, generator=generator, dtype=torch.float64):
        yield x, x.sum(0, keepdim=True).sin().expand(12)


def build_model(mesh):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 48), torch.nn.Tanh(), torch.nn.Linear(48, 12)
    model = torch.nn.Sequential(*layers).double()
    if mesh["tp"].size() > 1:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


class Weights:
    """The model and the optimizer, under names that do not depend on the mesh."""

    def __init__(self, model, optimizer):
        self.parts = model, optimizer

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, state):
        model, optimizer = state["model"], state["optimizer"]
        set_state_dict(*self.parts, model_state_dict=model, optim_state_dict=optimizer)


def whole_checkpoints(folder):
    """Oldest first. `.metadata` is written last, so a save that was killed has none."""
    return sorted(path.parent for path in folder.glob("step-*/.metadata"))


def finish(saving, folder):
    """Wait for the save that is under way. Only then may older checkpoints go."""
    if saving is not None:
        saving.result()
        if dist.get_rank() == 0:
            for old in whole_checkpoints(folder)[:-1]:
                shutil.rmtree(old)


def train(folder, tp):
    shape = dist.get_world_size() // tp, tp
    if shape[0] * tp != dist.get_world_size() or GLOBAL_BATCH % shape[0]:
        raise SystemExit(f"The processes must be --tp times a divisor of {GLOBAL_BATCH}.")
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    model = build_model(mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    stream = ShardedStream(range(120), read, lanes=12, endless=True)
    loader = DataLoader(stream, GLOBAL_BATCH // shape[0], topology=mesh["dp"])

    parts = {"weights": Weights(model, optimizer), "loader": GatheredState(loader)}
    for latest in whole_checkpoints(folder)[-1:]:
        dcp.load(parts, checkpoint_id=latest)
    if loader.position >= STEPS * GLOBAL_BATCH:
        return
    # The save's collectives run in another thread, and must not cross those of the training.
    saving, saving_group = None, dist.new_group(backend="gloo")

    for x, y in loader:
        loss = torch.nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps = loader.last_batch.step + 1
        if steps % SAVE_EVERY == 0 or steps == STEPS:
            finish(saving, folder)
            path = folder / f"step-{steps:08}"
            saving = dcp.async_save(parts, checkpoint_id=path, process_group=saving_group)
            if dist.get_rank() == 0:
                print(f"step {steps}: loss {loss.item():.4f}", flush=True)
        if steps == STEPS:
            break
    finish(saving, folder)


def main(folder, tp=1):
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    train(folder, tp)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, nargs="?", default="checkpoints")
    parser.add_argument("--tp", type=int, default=1, help="processes that share a data rank")
    main(**vars(parser.parse_args()))
