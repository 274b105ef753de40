"""A framework's ranks cannot be changed by an assignment to `loader.topology`."""

import pytest
from accelerate import Accelerator
from lightning.fabric import Fabric

from seekloader import DataLoader, Topology
from tests.integrations.lightning.harness import fit, shuffled
from tests.support.ranks import run_apart, run_ranks


def refuses(loader):
    before = loader.topology
    with pytest.raises(RuntimeError, match="A framework has given"):
        loader.topology = Topology(0, 3)
    return loader.topology == before


def in_loop(loader):
    return [refuses(loader), *(refuses(loader) for _ in loader)]


def under_accelerate():
    return in_loop(Accelerator(cpu=True).prepare(DataLoader(range(8), 2)))


def under_fabric():
    return in_loop(Fabric(accelerator="cpu", devices=1).setup_dataloaders(DataLoader(range(8), 2)))


def under_lightning():
    loader, found = shuffled(), []
    fit(loader, hook=lambda _, name: name == "training_step" and found.append(refuses(loader)))
    return found


@pytest.mark.parametrize("run", [under_accelerate, under_fabric, under_lightning])
def test_a_new_topology_is_refused_in_one_process(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert set(run_apart(run)) == {True}


def test_a_new_topology_is_refused_on_two_ranks():
    assert run_ranks(2, lambda _: under_accelerate(), timeout=60) == [[True] * 3] * 2
