"""A thread prepares batches ahead of training, and a kill still loses no row.

python examples/prefetch_thread.py checkpoint.pt
"""

import queue
import sys
import threading
from pathlib import Path

import torch

from seekloader import DataLoader

EPOCHS, DEPTH, SAVE_EVERY = 3, 2, 5


def prefetched(loader):
    """The batches of all remaining epochs, read by a thread up to DEPTH ahead."""
    ready = queue.Queue(DEPTH)

    def read():
        try:
            for _ in loader.epochs(EPOCHS):
                for batch in loader:
                    ready.put(batch)  # Here is the place to copy it to the device.
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, daemon=True).start()
    while (item := ready.get()) is not None:
        if isinstance(item, Exception):
            raise item
        yield item


def save(parts, path):
    partial = path.with_suffix(".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


def main(path):
    torch.manual_seed(0)
    inputs = torch.randn(100, 8)
    dataset = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    # rng=None, because seeding a fetch would touch generators that the training thread uses.
    loader = DataLoader(dataset, batch_size=4, shuffle=True, rng=None, auto_commit=False)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)
    print(f"starting at epoch {loader.epoch}, position {loader.position}", flush=True)

    for count, (x, y) in enumerate(prefetched(loader), 1):
        loss = torch.nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loader.commit()  # the oldest open step, which is the one just trained on
        if count % SAVE_EVERY == 0:
            save(parts, path)
    save(parts, path)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.pt"))
