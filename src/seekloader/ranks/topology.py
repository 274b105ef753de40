"""Who this process is among the data-parallel ranks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from seekloader.errors import whole_number
from seekloader.orders.dealing import MAX_RANKS

# The innermost launcher comes first: torchrun under srun sets both pairs.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    # A batch script outside srun has SLURM_NTASKS too, so the step's own count is preferred.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


@dataclass(frozen=True)
class Topology:
    """This process is data rank `rank` of `world_size`.

    Processes that hold parts of one model replica have the same data rank.

    Args:
        rank: From 0 to `world_size - 1`.
        world_size: The number of data-parallel ranks.
        group: The process group in which they talk. By default the default group.

    Example::

        >>> loader = seekloader.DataLoader(range(8), 2, topology=seekloader.Topology(1, 2))
        >>> list(loader)
        [tensor([1, 3]), tensor([5, 7])]
    """

    rank: int
    world_size: int
    group: "dist.ProcessGroup | None" = field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        world_size = whole_number("world_size", self.world_size, 1, MAX_RANKS)
        object.__setattr__(self, "world_size", world_size)
        object.__setattr__(self, "rank", whole_number("rank", self.rank, 0, world_size - 1))

    def __reduce__(self) -> tuple[type["Topology"], tuple[int, int]]:
        return type(self), (self.rank, self.world_size)  # A group cannot leave its process.

    @classmethod
    def from_group(cls, group: "dist.ProcessGroup | None" = None) -> "Topology":
        """Each process of `group`, or of the default group, is one data rank.

        Raises:
            ValueError: If this process is not in the group.

        Example::

            >>> seekloader.Topology.from_group()  # doctest: +SKIP
        """
        rank = dist.get_rank(group)
        if rank < 0:
            raise ValueError(
                "This process is not a member of the group. Pass the data-parallel group that it "
                "belongs to."
            )
        return cls(rank, dist.get_world_size(group), group=group)

    @classmethod
    def from_mesh(
        cls, mesh: DeviceMesh, dims: str | int | Sequence[str | int] | None = None
    ) -> "Topology":
        """The data ranks run along some dimensions of a device mesh.

        Args:
            mesh: A mesh that this process is in.
            dims: By name or number, outermost first. A mesh of one dimension needs none.

        Example::

            >>> seekloader.Topology.from_mesh(mesh, ("dp_replicate", "dp_shard"))  # doctest: +SKIP
        """
        names = mesh.mesh_dim_names or ()
        if dims is None:
            if mesh.ndim != 1:
                raise ValueError(
                    f"The mesh has {mesh.ndim} dimensions {names}, and only you know which of "
                    "them split the data. Pass Topology.from_mesh(mesh, dims)."
                )
            dims = 0
        given = [dims] if isinstance(dims, str | int) else list(dims)
        axes = [names.index(dim) if dim in names else dim for dim in given]
        if len(set(axes)) != len(axes) or not all(axis in range(mesh.ndim) for axis in axes):
            raise ValueError(
                f"dims must name distinct dimensions of the mesh, which has "
                f"{names or list(range(mesh.ndim))}, but got {dims!r}."
            )
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("This process is not in the mesh. Pass the mesh that it belongs to.")
        rank, world_size = 0, 1
        for axis in map(int, axes):
            rank = rank * mesh.size(axis) + coordinate[axis]
            world_size *= mesh.size(axis)
        return cls(rank, world_size, group=mesh.get_group(axes[0]) if len(axes) == 1 else None)

    @classmethod
    def from_env(cls) -> "Topology":
        """Read the variables of torchrun, Open MPI, LSF or SLURM. With none, one process.

        It is for jobs with no process group, and is never applied unasked.

        Raises:
            ValueError: If a rank is set without its world size, or the other way round.

        Example::

            >>> seekloader.Topology.from_env()
            Topology(rank=0, world_size=1)
        """
        for names in _LAUNCHERS:
            if all(name in os.environ for name in names):
                try:
                    return cls(*(int(os.environ[name]) for name in names))
                except ValueError as error:
                    found = ", ".join(f"{name}={os.environ[name]!r}" for name in names)
                    raise ValueError(f"{found} is not a rank and a world size: {error}") from None
        for rank, size in _LAUNCHERS:
            if os.environ.get(rank, "0") != "0" or os.environ.get(size, "1") != "1":
                raise ValueError(
                    f"Only one of {rank} and {size} is set. Set both, or pass "
                    "Topology(rank, world_size)."
                )
        return cls(0, 1)


TopologyLike: TypeAlias = "Topology | dist.ProcessGroup | DeviceMesh"
ALONE = Topology(0, 1)


def is_topology(value: object) -> bool:
    is_group = dist.is_available() and isinstance(value, dist.ProcessGroup)
    return is_group or isinstance(value, Topology | DeviceMesh)


def as_topology(value: "TopologyLike | None") -> Topology | None:
    if value is None or isinstance(value, Topology):
        return value
    if isinstance(value, DeviceMesh):
        return Topology.from_mesh(value)
    if is_topology(value):
        return Topology.from_group(value)
    raise TypeError(
        "topology must be a seekloader.Topology, a process group that this process is in, or a "
        f"1-D DeviceMesh, but got {value!r}."
    )


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
