"""Training on images from a server that answers late and sometimes fails. It resumes exactly.

python examples/remote_data.py folder

The server runs on loopback. urllib3 downloads and retries, and joblib keeps the files in the
folder, beside the checkpoint. Kill it at any time, and run it again.
"""

import io
import itertools
import os
import random
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import joblib
import numpy as np
import torch
import urllib3
from PIL import Image

from seekloader import DataLoader

ROWS, EPOCHS, SAVE_EVERY, IN_FLIGHT, CROP = 256, 2, 5, 64, 16


@cache
def connections(process):
    """A forked worker must not use its parent's. This `Retry` draws no random number."""
    retries = urllib3.Retry(8, backoff_factor=0.05, status_forcelist=[429, 500, 502, 503, 504])
    return urllib3.PoolManager(maxsize=IN_FLIGHT, retries=retries, timeout=10)


def download(server, name):
    response = connections(os.getpid()).request("GET", f"{server}/{name}")
    if response.status != 200:
        raise OSError(f"{server}/{name} gave status {response.status}")
    return response.data


class RemoteImages(torch.utils.data.Dataset):
    """A read only waits. Many run at once, so it leaves all that is random to `augment`."""

    def __init__(self, server, names, labels, cache_folder):
        self.names, self.labels, self._server = names, labels, server
        # It renames a file into place once it is whole, so a kill leaves no half of one.
        self._download = joblib.Memory(cache_folder, verbose=0).cache(download, ignore=["server"])

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self._download(self._server, self.names[index]), self.labels[index]


def augment(row):
    file, label = row
    with Image.open(io.BytesIO(file)) as image:
        left, top = (random.randrange(side - CROP) for side in image.size)
        pixels = np.array(image.crop((left, top, left + CROP, top + CROP)))
    return torch.from_numpy(pixels).flatten() / 255, label


def train(server, folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = torch.nn.Linear(3 * CROP * CROP, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    names, labels = [f"{row}.jpg" for row in range(ROWS)], [row % 2 for row in range(ROWS)]
    loader = DataLoader(
        RemoteImages(server, names, labels, folder / "cache"),
        batch_size=16,
        shuffle=True,
        concurrency=IN_FLIGHT,
        transform=augment,
        device=device,
    )

    path, parts = folder / "checkpoint.pt", {"model": model, "optim": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)
    print(f"starting at epoch {loader.epoch}, position {loader.position}", flush=True)

    for _ in loader.epochs(EPOCHS):
        for images, targets in loader:
            loss = torch.nn.functional.cross_entropy(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (loader.last_batch.step + 1) % SAVE_EVERY == 0:
                save(parts, path)
    save(parts, path)
    print(loader.stats)


def save(parts, path):
    partial = path.with_suffix(".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


# The rest stands in for an object store.


def jpeg(row):
    """Odd rows are brighter."""
    pixels = np.random.default_rng(row).integers(128, size=(32, 32, 3)) + 127 * (row % 2)
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@contextmanager
def serving(file_of, delay=0.03, fails_every=10):
    """The address of a server that answers "/7.jpg" with `file_of(7)`, or else with an error."""
    requests = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            time.sleep(delay)
            fails = next(requests) % fails_every == 0
            body = b"" if fails else file_of(int(Path(self.path).stem))
            self.send_response_only(503 if fails else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with serving(jpeg) as address:
        train(address, Path(sys.argv[1] if len(sys.argv) > 1 else "remote-run"))
