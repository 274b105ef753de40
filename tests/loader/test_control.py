"""The adapters reach a loader through `control`, and nothing reads the program's frames."""

import re
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils import data

import seekloader
from seekloader import DataLoader, RandomSampler
from seekloader.loader import control
from tests.support.data import Rows, flat, take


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
    control.watch(loader, lambda loader: hook)
    batches = iter(loader)
    assert flat(take(batches)) == [0, -1, -2, -3, -4, -5]
    facts = [(s.indices, s.ends_pass, control.remainder(loader, s)) for s in hook.steps]
    assert facts == [([0, 1, 2, 3], False, -1), ([4, 5], True, 2)]
    assert hook.closed

    hook = Hook()
    next(batches := iter(loader))
    assert not hook.closed
    del batches
    assert hook.closed


def test_a_watcher_may_give_a_side_pass_that_moves_nothing():
    loader = DataLoader(Rows(12), 4, shuffle=True)
    batches = iter(loader)
    first, state = take(batches, 2), loader.state_dict()
    control.watch(loader, lambda loader: control.side_pass(loader, 0))
    whole = take(loader)
    assert loader.state_dict() == state
    assert first + take(batches) == whole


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
