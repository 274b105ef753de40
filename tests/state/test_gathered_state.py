"""`GatheredState` under torch.distributed.checkpoint, on real ranks."""

import base64
import json
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh

from seekloader import DataLoader, DataWarning, GatheredState, ShardedStream, Topology
from tests.golden import dcp_recipes
from tests.golden.cases import CountsReads, Marked, MarkedContinues, Shuffles
from tests.support.data import take
from tests.support.ranks import run_apart, run_ranks

opened = []


def read(shard):
    opened.append(shard)
    return iter(range(100 * shard, 100 * shard + 4))


def shards(size=2, **arguments):
    return DataLoader(ShardedStream(range(400), read, lanes=12, endless=True), size, **arguments)


KINDS = {
    "table": lambda ranks: DataLoader(Marked(21), 2, True, topology=ranks),
    "unsplit": lambda ranks: DataLoader(
        Marked(7 + ranks.rank), 2, True, shard=False, seed=ranks.rank, topology=ranks
    ),
    "sampler": lambda ranks: DataLoader(Marked(19), 2, sampler=Shuffles(19), topology=ranks),
    "stateful dataset": lambda ranks: DataLoader(CountsReads(15), 2, True, topology=ranks),
    "own streams": lambda ranks: DataLoader(
        MarkedContinues(8, 50 * ranks.rank), 2, shard=False, topology=ranks
    ),
    "dealt stream": lambda ranks: DataLoader(MarkedContinues(30), 2, shard=True, topology=ranks),
    "shards": lambda ranks: shards(topology=ranks),
}


def parts(loader):
    return {"loader": GatheredState(loader)}


def loaded(loader, folder, key="loader"):
    dcp.load({key: GatheredState(loader)}, checkpoint_id=folder)
    return loader


def steps_of(loader):
    return chain.from_iterable(repeat(loader))


def meshes():
    """Two data ranks with two tensor-parallel peers each, named in both ways."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    hybrid = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replicate", "shard", "tp"))
    yield "one", Topology.from_mesh(mesh["dp"])
    yield "two", Topology.from_mesh(hybrid, ("replicate", "shard"))


def every_kind(rank, folder):
    warnings.simplefilter("error", DataWarning)
    for dims, ranks in meshes():
        for name, build in KINDS.items():
            loader, path = build(ranks), folder / f"{name} {dims}"
            take(batches := steps_of(loader), 6)
            dcp.save(parts(loader), checkpoint_id=path)
            rest, fresh = take(batches, 4), build(ranks)
            torch.manual_seed(rank)
            before = torch.get_rng_state()
            loaded(fresh, path)
            assert torch.equal(torch.get_rng_state(), before), name
            assert take(steps_of(fresh), 4) == rest, (name, dims)
            torch.manual_seed(0)

        loader = shards(6, topology=ranks)
        take(batches := iter(loader), 40)
        dcp.save(parts(loader), checkpoint_id=folder / dims)
        wanted = [sorted(set(step)) for step in dcp_recipes.global_batches(batches, 3)]
        opened.clear()
        assert dcp_recipes.global_batches(iter(loaded(shards(3), folder / dims)), 3) == wanted
        assert len(opened) < 20  # Each rank's past is 30 shards.


def test_every_kind_of_data_resumes_over_a_mesh_with_tensor_parallel_peers(tmp_path):
    run_ranks(4, every_kind, tmp_path, timeout=120)


class HeldWriter(dcp.FileSystemWriter):
    def __init__(self, path):
        super().__init__(path)
        self.may_write = threading.Event()

    def write_data(self, *arguments):
        assert self.may_write.wait(60)
        return super().write_data(*arguments)


def beside_training(rank, folder):
    warnings.simplefilter("error", DataWarning)
    own_group = dist.new_group(backend="gloo")
    loader, writer = shards(), HeldWriter(folder / "async")
    take(batches := iter(loader), 5)
    saving = dcp.async_save(parts(loader), storage_writer=writer, process_group=own_group)
    rest = take(batches, 4)
    assert GatheredState(loader).state_dict()["step"] == 9
    writer.may_write.set()
    saving.result()
    assert take(loaded(shards(), folder / "async"), 4) == rest

    # A thread saves what is committed, while the default group is in use in another order.
    loader = shards(auto_commit=False)
    taken = take(batches := iter(loader), 4)
    loader.commit()
    with ThreadPoolExecutor(1) as thread:
        early = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
        arguments = {"checkpoint_id": folder / "thread", "process_group": own_group}
        thread.submit(dcp.save, parts(loader), **arguments).result(60)
        early.wait() if early else dist.all_reduce(torch.ones(1))
    if rank == 0:  # The ranks now stand apart, which must not keep a load from going back.
        loader.commit()
    assert take(loaded(loader, folder / "thread"), 3) == taken[1:]

    # Ranks of a table that have committed different rows.
    loader = DataLoader(range(24), 2, True, shard=True, auto_commit=False)
    taken = take(batches := iter(loader), 3)
    loader.commit(2 * rank)
    dcp.save(parts(loader), checkpoint_id=folder / "open")
    resumed = loaded(DataLoader(range(24), 2, True, auto_commit=False), folder / "open")
    return taken[2 * rank] + [*chain.from_iterable(take(resumed))]


def test_saves_beside_the_training_and_with_open_steps(tmp_path):
    first, second = run_ranks(2, beside_training, tmp_path, timeout=80)
    assert sorted(first + second) == list(range(24))


class Generator:
    def state_dict(self):
        return {"state": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["state"])


class Wrapper:
    def __init__(self, loader):
        self.inner = GatheredState(loader)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.after = self.inner.state_dict()


def new_loaders(folder):
    def build():
        torch.manual_seed(0)
        return DataLoader(range(12), 2, shuffle=True)

    loader = build()
    assert isinstance(GatheredState(loader), Stateful)
    dcp.save(parts(loader), checkpoint_id=folder / "unbegun")
    assert take(loaded(DataLoader(range(12), 2, True), folder / "unbegun")) == take(loader)

    # A draw that was taken back after the generator's own load would undo that load.
    take(batches := iter(loader := build()), 2)
    dcp.save({"generator": Generator(), **parts(loader)}, checkpoint_id=folder / "begun")
    saved, wrapper = torch.get_rng_state(), Wrapper(build())
    dcp.load({"generator": Generator(), "loader": wrapper}, checkpoint_id=folder / "begun")
    assert torch.equal(torch.get_rng_state(), saved)
    assert wrapper.after == loader.state_dict()

    by_hand = GatheredState(DataLoader(range(12), 2, shuffle=True))
    dcp.load(state := {"loader": by_hand.state_dict()}, checkpoint_id=folder / "begun")
    by_hand.load_state_dict(state["loader"])
    assert torch.equal(torch.get_rng_state(), saved)
    assert take(by_hand.loader) == take(batches)

    lacking = {"other": GatheredState(fresh := build())}
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(lacking, checkpoint_id=folder / "begun")
    lenient = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(lacking, checkpoint_id=folder / "begun", planner=lenient)
    assert take(fresh) == take(build())


def test_a_load_leaves_the_generator_alone_and_a_new_loader_can_be_saved(tmp_path):
    run_apart(new_loaders, tmp_path)
    with pytest.raises(TypeError, match="from_torch"):
        GatheredState(torch.utils.data.DataLoader(range(2)))


def released(rank, folder, cases):
    for name, case in cases.items():
        _, kind, recipe = name.split("/")
        loader, path = dcp_recipes.build(kind), folder / name
        with warnings.catch_warnings(action="error", category=DataWarning):
            if name == "1/shards/the loader":  # That release kept one rank's lanes.
                warnings.filterwarnings("ignore", category=DataWarning)
            if recipe != "a key for each":
                loaded(loader, path)
            elif dist.get_world_size() == 2:
                loaded(loader, path, f"loader{rank}")
            else:  # as in docs/fsdp.md
                old = {f"loader{rank}": loader.state_dict() for rank in range(2)}
                dcp.load(old, checkpoint_id=path)
                loader.load_state_dict(list(old.values()))
            assert dcp_recipes.global_batches(iter(loader), 5) == case["steps"], name


@pytest.mark.parametrize("ranks", [2, 3])
def test_what_the_releases_saved_still_opens(ranks, tmp_path):
    cases = json.loads(dcp_recipes.FILE.read_text())
    assert len(cases) == 12
    for name, case in cases.items():
        (tmp_path / name).mkdir(parents=True)
        for file, text in case["files"].items():
            (tmp_path / name / file).write_bytes(zlib.decompress(base64.b64decode(text)))
    run_ranks(ranks, released, tmp_path, cases, timeout=80)
