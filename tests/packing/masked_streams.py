"""Loaders of packs with masks. Under a release that ignored masks, this prints their states.

PYTHONPATH=RELEASE/src python tests/packing/masked_streams.py
"""

import inspect
import json
from itertools import islice

from torch.utils import data

from seekloader import DataLoader, ShardedStream, pack

TAKEN = 5


def packs(shard=0, first=1):
    """Each document repeats one token, so that a prompt looks like padding."""
    sizes = (3 + (number * 7 + shard) % 9 for number in range(30))
    documents = (
        {"input_ids": [100 * shard + token] * size, "completion_mask": [0] * (size - 2) + [1, 1]}
        for token, size in enumerate(sizes, first)
    )
    cutting = {"overlong": "cut"} if "overlong" in inspect.signature(pack).parameters else {}
    return pack(documents, 8, **cutting)


class Copying(data.IterableDataset):
    def __init__(self, read):
        self.read = read

    def __iter__(self):
        worker = data.get_worker_info()
        return ({**row, "weight": 1} for row in self.read(worker.id if worker else 0))


class Counting(Copying):
    given = 0

    def __iter__(self):
        for row in islice(self.read(0), self.given, None):
            self.given += 1
            yield row
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


LOADERS = {
    "stream": lambda read: DataLoader(Copying(read), 2),
    "workers": lambda read: DataLoader(Copying(read), 2, num_workers=2),
    "stateful": lambda read: DataLoader(Counting(read), 2),
    "shards": lambda read: DataLoader(ShardedStream(range(4), read, lanes=2), 2, seed=0),
    "lists": lambda read: DataLoader(
        ShardedStream(range(4), lambda shard: list(read(shard)), lanes=2), 2, seed=0
    ),
    "shared shard": lambda read: DataLoader(ShardedStream([0], read, lanes=2), 2, seed=0),
}


def tokens(batches):
    return [" ".join(map(str, batch["input_ids"].flatten().tolist())) for batch in batches]


if __name__ == "__main__":
    cases = {}
    for name, build in LOADERS.items():
        tokens(islice(batches := iter(loader := build(packs)), TAKEN))
        cases[name] = {"state": loader.state_dict(), "rest": tokens(batches)}
    print(json.dumps(cases))
