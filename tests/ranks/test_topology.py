import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from seekloader import DataLoader, Topology
from tests.support.data import Rows, flat, take
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, (2, 4)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "3"}, (1, 3)),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2"}, (1, 2)),
        ({"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, (5, 6)),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "2"}, (1, 2)),
    ],
)
def test_from_env(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Topology.from_env() == Topology(*expected)


@pytest.mark.parametrize(
    "variables", [{"RANK": "1"}, {"RANK": "x", "WORLD_SIZE": "2"}, {"RANK": "2", "WORLD_SIZE": "2"}]
)
def test_from_env_refuses_nonsense(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="RANK"):
        Topology.from_env()


@pytest.mark.parametrize("arguments", [(2, 2), (-1, 2), (0, 0)])
def test_a_rank_must_lie_in_the_world(arguments):
    with pytest.raises(ValueError, match="must be at"):
        Topology(*arguments)


def test_a_launch_without_a_group_is_not_split(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = DataLoader(Rows(4))
    assert take(loader) == take(loader) == [[0], [1], [2], [3]]
    assert flat(take(DataLoader(Rows(4), topology=Topology.from_env()))) == [1, 3]
    assert len(take(DataLoader(Rows(4), shard=False))) == 4
    with pytest.raises(ValueError, match="every process would read all the data"):
        take(DataLoader(Rows(4), shard=True))


def test_meshes_and_groups():
    def look(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        odd = dist.new_group([1, 3])
        for dims in (None, "pp", ("dp", "dp"), 2):
            with pytest.raises(ValueError, match="dims"):
                Topology.from_mesh(mesh, dims)
        if rank % 2:
            assert DataLoader(Rows(4), topology=odd).topology == Topology(rank // 2, 2)
        else:
            with pytest.raises(ValueError, match="not a member"):
                Topology.from_group(odd)
        found = [Topology.from_mesh(mesh, dims) for dims in ("dp", 1, ("dp", "tp"), ["tp", "dp"])]
        return [(topology.rank, topology.world_size) for topology in found]

    assert run_ranks(4, look) == [
        [(rank // 2, 2), (rank % 2, 2), (rank, 4), (rank % 2 * 2 + rank // 2, 4)]
        for rank in range(4)
    ]
