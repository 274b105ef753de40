"""Training under Accelerate that goes on from its latest checkpoint, on any number of processes.

python examples/train_accelerate.py checkpoints --stop-after 25
ACCELERATE_USE_CPU=true torchrun --nproc-per-node 2 examples/train_accelerate.py checkpoints
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator

from seekloader import DataLoader

EPOCHS, GLOBAL_BATCH, SAVE_EVERY = 3, 24, 5


def make_dataset(rows):
    inputs = torch.randn(rows, 8)
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True).tanh())


def save(accelerator, path):
    """A checkpoint gets its final name only once all processes have written their part."""
    partial = path.with_name(f"partial-{path.name}")
    accelerator.save_state(partial)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        partial.rename(path)


@torch.no_grad()
def evaluate(accelerator, model, loader):
    errors = [accelerator.gather_for_metrics((model(x) - y).square()) for x, y in loader]
    return torch.cat(errors)


def train(accelerator, folder, stop_after):
    torch.manual_seed(0)
    batch_size = GLOBAL_BATCH // accelerator.num_processes
    loader = DataLoader(make_dataset(480), batch_size, shuffle=True)
    validation = DataLoader(make_dataset(101), batch_size)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    model, optimizer, loader, validation = accelerator.prepare(model, optimizer, loader, validation)

    if checkpoints := sorted(folder.glob("step-*")):
        accelerator.load_state(checkpoints[-1])
    accelerator.print(f"starting at epoch {loader.epoch}, position {loader.position}")

    for epoch in loader.epochs(EPOCHS):
        for x, y in loader:
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            steps = loader.last_batch.step + 1
            if steps % SAVE_EVERY == 0:
                save(accelerator, folder / f"step-{steps:06}")
            if steps == stop_after:
                return
        errors = evaluate(accelerator, model, validation)
        accelerator.print(f"epoch {epoch}: loss {errors.mean():.4f} on {len(errors)} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--stop-after", type=int, help="stop at this step, as if preempted")
    accelerator = Accelerator()
    train(accelerator, **vars(parser.parse_args()))
    accelerator.free_memory()  # Gloo can hang if DDP outlives the process group.
    accelerator.end_training()
