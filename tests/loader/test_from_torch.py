"""DataLoader.from_torch. tests/peers has other libraries' loaders."""

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, DataWarning, Topology


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize("dataset", [range(10), Stream()], ids=["indexed", "stream"])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"batch_size": None}, {"batch_size": 4, "drop_last": True, "collate_fn": tuple}],
)
def test_the_batches_are_torchs(dataset, arguments):
    theirs = data.DataLoader(dataset, **arguments)
    assert repr(list(DataLoader.from_torch(theirs))) == repr(list(theirs))


def test_samplers_and_worker_settings_are_kept():
    workers = {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": True, "timeout": 9}
    theirs = data.DataLoader(
        range(6), batch_sampler=[[5, 1], [0]], multiprocessing_context="fork", **workers
    )
    ours = DataLoader.from_torch(theirs)
    assert {name: getattr(ours, name) for name in workers} == workers
    assert ours.multiprocessing_context.get_start_method() == "fork"
    alone = DataLoader.from_torch(theirs, num_workers=0)
    assert [batch.tolist() for batch in alone] == [[5, 1], [0]]


def test_a_shuffling_loader_gets_the_order_of_a_change_of_import():
    ours = DataLoader.from_torch(data.DataLoader(range(20), 4, shuffle=True), seed=3)
    assert torch.equal(
        *(torch.cat(list(x)) for x in (ours, DataLoader(range(20), 4, True, seed=3)))
    )


def test_keywords_replace_what_they_rule_out():
    def batches(**keywords):
        theirs = data.DataLoader(range(6), 2, shuffle=True)
        return [batch.tolist() for batch in DataLoader.from_torch(theirs, **keywords)]

    assert batches(shuffle=False, batch_size=3) == [[0, 1, 2], [3, 4, 5]]
    assert batches(batch_sampler=[[4], [2, 3]]) == [[4], [2, 3]]
    assert batches(sampler=range(4), topology=Topology(1, 2), shard=True) == [[2, 3]]
    with pytest.raises(TypeError, match="keeps the loader's dataset"):
        batches(dataset=range(3))


def test_a_subclasss_own_attributes_are_not_taken_for_arguments():
    class Theirs(data.DataLoader):
        def __init__(self):
            super().__init__(range(4), 2, shuffle=True)
            self.shuffle, self.seed, self.shard = True, "theirs", 3

    ours = DataLoader.from_torch(Theirs())
    assert sorted(torch.cat(list(ours)).tolist()) == [0, 1, 2, 3]


@pytest.mark.parametrize(("then", "now"), [(None, 2), (2, None)])
def test_torchs_own_collation_follows_the_batch_size(then, now):
    rows = [[0, 1], [2, 3]]
    ours = DataLoader.from_torch(data.DataLoader(rows, then), batch_size=now)
    assert repr(list(ours)) == repr(list(data.DataLoader(rows, now)))


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: vars(loader).update(batch_sampler=[[4, 3, 2], [0]]),
        lambda loader: vars(loader.batch_sampler).update(batch_size=3),
        lambda loader: vars(loader.batch_sampler).update(sampler=[4, 3]),
        lambda loader: vars(loader.batch_sampler).update(drop_last=True),
        lambda loader: setattr(type(loader), "collate_fn", property(lambda _: tuple)),
    ],
)
def test_the_batches_are_those_of_a_loader_that_was_changed_once_built(change):
    theirs = type("Theirs", (data.DataLoader,), {})(range(5), 2)
    before = repr(list(theirs))
    change(theirs)
    assert repr(list(DataLoader.from_torch(theirs))) == repr(list(theirs)) != before


@pytest.mark.parametrize("name", ["__len__", "state_dict"])
def test_a_method_that_is_left_behind_warns(name):
    theirs = type("Theirs", (data.DataLoader,), {name: lambda *_: 1})(range(4))
    with pytest.warns(DataWarning, match=f"Theirs has its own {name}") as told:
        DataLoader.from_torch(theirs)
    assert told[0].filename == __file__


def test_what_would_lose_its_iteration_is_refused():
    class Doubling(data.DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    with pytest.raises(TypeError, match="Doubling has its own __iter__"):
        DataLoader.from_torch(Doubling(range(4)))
    with pytest.raises(TypeError, match="has its own set_epoch"):
        DataLoader.from_torch(type("Theirs", (data.DataLoader,), {"set_epoch": print})(range(4)))
    with pytest.raises(TypeError, match="but got a list"):
        DataLoader.from_torch([1, 2])
    with pytest.raises(TypeError, match="already"):
        DataLoader.from_torch(DataLoader(range(4)))
