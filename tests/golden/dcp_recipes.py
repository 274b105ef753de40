"""The ways in which the releases' docs saved through torch.distributed.checkpoint, on two ranks.

    PYTHONPATH=../release/src python -m tests.golden.dcp_recipes

adds a release's files to dcp_recipes.json, with the global batches that came after them.
"""

import json
from itertools import islice, product
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from seekloader import DataLoader, ShardedStream

FILE = Path(__file__).with_suffix(".json")
RECIPES = {
    "the loader": lambda loader: {"loader": loader},
    "gather_state": lambda loader: {"loader": loader.gather_state()},
    "a key for each": lambda loader: {f"loader{dist.get_rank()}": loader},
}


def read(shard):
    return iter(range(100 * shard, 100 * shard + 5 + shard % 3))


def build(kind):
    size = 6 // dist.get_world_size()
    if kind == "table":
        return DataLoader(range(90), size, shuffle=True, shard=True, seed=3)
    return DataLoader(ShardedStream(range(24), read, lanes=6, endless=True), size, seed=3)


def global_batches(batches, count):
    own, parts = [batch.tolist() for batch in islice(batches, count)], [0] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return [sorted(row for batch in step for row in batch) for step in zip(*parts, strict=True)]


def record():
    from tests.golden.checkpoints import pack

    cases = {}
    for kind, recipe in product(("table", "shards"), RECIPES):
        loader, folder = build(kind), f"{kind} {recipe}"
        global_batches(batches := iter(loader), 9)
        dcp.save(RECIPES[recipe](loader), checkpoint_id=folder)
        name = f"{loader.state_dict()['version']}/{kind}/{recipe}"
        cases[name] = {"steps": global_batches(batches, 5), "files": pack(folder, ("*",))}
    return cases


if __name__ == "__main__":
    import tests.golden.write  # noqa: F401  It lets a release import the helpers.
    from tests.golden.checkpoints import on_ranks

    known = json.loads(FILE.read_text()) if FILE.exists() else {}
    cases = on_ranks(record)[0] | known
    lines = (f"{json.dumps(name)}:{json.dumps(cases[name])}" for name in sorted(cases))
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
