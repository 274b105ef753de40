"""The adapters reach a loader through its `Driver`, and nothing reads the program's frames."""

import multiprocessing
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils import data

import seekloader
from seekloader import DataLoader, Driver, RandomSampler, Topology
from tests.support import shards, streams
from tests.support.data import Rows, flat, take, through_json
from tests.support.ranks import run_ranks


def test_adapters_and_audit_name_no_private_member_of_ours():
    def private(loader):
        return {name for name in vars(loader) if name.startswith("_")}

    ours = private(DataLoader(Rows(4))) - private(data.DataLoader(Rows(4)))
    ours |= private(RandomSampler(Rows(4))) | {"_settled"}
    pattern = re.compile(rf"(?<!self)[.\"]({'|'.join(ours)})\b")
    root = Path(seekloader.__file__).parent
    files = [*root.glob("integrations/**/*.py"), *root.glob("tools/**/*.py")]
    assert files
    assert not {path.name: found for path in files if (found := pattern.findall(path.read_text()))}


class Hook:
    def __init__(self):
        self.steps, self.closed = [], False

    def hand_over(self, batch, step):
        self.steps.append(step)
        return -batch

    def close(self):
        self.closed = True


def test_a_hook_gets_each_batch_with_its_steps_facts():
    loader, hook = DataLoader(Rows(6), 4), Hook()
    Driver(loader).on_pass(lambda loader: hook)
    batches = iter(loader)
    assert flat(take(batches)) == [0, -1, -2, -3, -4, -5]
    facts = [(s.indices, s.ends_pass, s.span.size) for s in hook.steps]
    assert facts == [([0, 1, 2, 3], False, 4), ([4, 5], True, 2)]
    assert hook.closed

    hook = Hook()
    next(batches := iter(loader))
    assert not hook.closed
    del batches
    assert hook.closed


def test_a_callback_may_give_a_side_pass_that_moves_nothing():
    loader = DataLoader(Rows(12), 4, shuffle=True)
    batches = iter(loader)
    first, state = take(batches, 2), loader.state_dict()
    Driver(loader).on_pass(lambda loader: Driver(loader).open_pass(side_epoch=0))
    whole = take(loader)
    assert loader.state_dict() == state
    assert first + take(batches) == whole


def test_the_users_own_arguments_win_over_bind():
    plain = DataLoader(Rows(8), 2, shuffle=True)
    own = DataLoader(Rows(8), 2, shuffle=True, seed=1, shard=False)
    for loader in (plain, own):
        Driver(loader).bind(seed=5, topology=Topology(1, 2))
    assert [(loader.seed, len(loader)) for loader in (plain, own)] == [(5, 2), (1, 4)]


def test_a_later_bind_keeps_what_it_leaves_out():
    driver = Driver(loader := DataLoader(Rows(8), 2))
    driver.bind(seed=5, topology=Topology(1, 2), shard=False)
    driver.bind(pad_streams=True)
    assert (loader.seed, loader.topology.rank, driver.info.is_split) == (5, 1, False)


def test_only_our_loaders_and_samplers_are_driven():
    with pytest.raises(TypeError, match="from_torch"):
        Driver(data.DataLoader(Rows(4)))
    driver = Driver(sampler := RandomSampler(Rows(8)))
    driver.bind(seed=3, topology=Topology(0, 2))
    assert (sampler.seed, len(sampler), driver.info.in_loader) == (3, 4, False)
    with pytest.raises(TypeError, match="loader around it"):
        driver.checkpoint()
    with pytest.raises(AttributeError):
        driver.info.seed = 4


KINDS = {
    "table": lambda: Rows(12),
    "stream": lambda: streams.Continues(12),
    "sharded": lambda: shards.stream_of([4, 4, 4]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_close_stops_the_workers_and_keeps_the_place(kind):
    def make():
        return DataLoader(KINDS[kind](), 2, seed=0, num_workers=1, persistent_workers=True)

    others = set(multiprocessing.active_children())
    driver, whole = Driver(loader := make()), take(make())
    first, state = take(batches := iter(loader), 2), loader.state_dict()
    driver.close()
    assert set(multiprocessing.active_children()) <= others
    assert loader.state_dict() == state
    assert first + take(batches) == whole
    driver.close()
    assert set(multiprocessing.active_children()) <= others


def _two_steps(rank, states):
    found = {}
    for kind in ("table", "sharded"):
        driver = Driver(loader := DataLoader(KINDS[kind](), 2))
        driver.bind(seed=0)
        if states:
            loader.load_state_dict(states[kind])
        rows, batches = [], iter(loader)
        for _ in range(loader.remaining if states and kind == "table" else 2):
            rows += next(batches).tolist()
        found[kind] = rows, through_json(driver.checkpoint())
    return found


def test_a_checkpoint_is_equal_on_all_ranks_and_loads_on_another_number():
    first, second = run_ranks(2, _two_steps, None)
    assert all(first[kind][1] == second[kind][1] for kind in first)
    rest = _two_steps(0, {kind: state for kind, (_, state) in first.items()})
    for kind, (rows, _) in rest.items():
        assert len({*first[kind][0], *second[kind][0], *rows}) == 12


def test_override_is_undone():
    driver = Driver(loader := DataLoader(Rows(7), 2, drop_last=True))
    with driver.override(drop_last=False):
        assert flat(take(loader)) == list(range(7))
    assert (len(loader), loader.drop_last) == (3, True)
    next(batches := iter(loader))
    earlier = driver.info.batch
    next(batches)
    with driver.override(batch=earlier):
        assert loader.last_batch.indices == [0, 1]
    assert loader.last_batch.indices == [2, 3]


def test_a_framework_says_when_the_batch_size_may_change():
    driver = Driver(loader := DataLoader(Rows(8), 2))
    driver.bind(resizes="between epochs")
    loader.batch_size = 4
    next(batches := iter(loader))
    with pytest.raises(RuntimeError, match="between epochs"):
        loader.batch_size = 1
    assert take(batches) == [[4, 5, 6, 7]]
    driver.bind(resizes="never")
    with pytest.raises(RuntimeError, match="this run's steps"):
        loader.batch_size = 1


def test_read_tells_what_a_state_holds():
    loader = DataLoader(Rows(8), 2, shuffle=True)
    take(batches := iter(loader), 2)
    loader.exclude(take(batches, 1)[0])
    found = Driver.read(loader.state_dict())
    assert (found.order, found.place.step, found.has_exclusions) == ("random", 3, True)
    assert Driver.read({"epoch": 1}) is None


def adopted():
    sampler = data.DistributedSampler(Rows(8), 1, 0)
    return DataLoader(Rows(8), sampler=sampler)


@pytest.mark.parametrize(
    "make",
    [
        adopted,
        lambda: DataLoader(Rows(8), shuffle=True),
        lambda: data.DataLoader(Rows(8), sampler=RandomSampler(Rows(8))),
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda loader: loader.sampler.set_epoch(1),
        lambda loader: next(iter(loader.sampler)),
        lambda loader: next(iter(loader)),
        lambda loader: getattr(loader, "_is_accelerate_prepared", None),
    ],
)
def test_a_tensor_that_the_calling_method_deletes_is_freed(make, use):
    class Loop:
        def run(self, loader):
            tensor = torch.zeros(1)
            alive = weakref.ref(tensor)
            use(loader)
            del tensor
            return alive()

    assert Loop().run(make()) is None
