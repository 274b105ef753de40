"""The collectives of a loader. It calls one only when told to."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from seekloader.errors import StateError
from seekloader.orders.keys import derive_key
from seekloader.ranks.handshake import ROWS
from seekloader.ranks.topology import Topology, has_process_group
from seekloader.state.format import RECORD, State, decode, encode
from seekloader.state.ledger import BatchInfo

T = TypeVar("T")
Joiner = Callable[[Sequence[State]], State | None]
"""Gets the states of the data ranks that the group has, in their order."""


def gather(tensor: torch.Tensor, batch: BatchInfo, topology: Topology) -> torch.Tensor:
    """Join per-sample values from all data ranks, in the order's order, without padding."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"gather() takes one tensor, but got a {type(tensor).__name__}. Convert it with "
            "torch.as_tensor, or gather its tensors one by one."
        )
    rows, count = len(tensor) if tensor.ndim else -1, len(batch.indices)
    header = [topology.rank, rows, count, batch.padding]
    row_kind = f"{tensor.dtype} in shape {tuple(tensor.shape[1:])}"
    header.append(zlib.crc32(row_kind.encode()))
    if topology.world_size == 1:
        _check_rows([header])
        return tensor.detach()[: count - batch.padding]
    _need_group(topology, "gather")
    home, tensor = tensor.device, tensor.to(_device_for(tensor, topology))
    headers = [
        h.tolist() for h in _all_gather(torch.tensor(header, device=tensor.device), topology)
    ]
    _check_rows(headers)
    if odd := [h[0] for h in headers if h[-1] != header[-1]]:
        # The collective would abort the process, or read one rank's bytes as the other's kind.
        raise ValueError(
            f"gather() needs rows of one dtype and shape on all ranks. Here they are {row_kind}, "
            f"and rank {odd[0]} has others. Pad them to a fixed length, or reduce each row first."
        )
    padded = tensor.new_zeros((max(h[1] for h in headers), *tensor.shape[1:]))
    padded[:rows] = tensor.detach()
    own = list(batch.positions)  # A batch that is dealt as one sample has one position.
    own = (own + own[-1:] * len(padded))[: len(padded)]
    parts = _all_gather(padded, topology)
    places = _all_gather(torch.tensor(own, dtype=torch.int64, device=tensor.device), topology)
    # Processes that share a replica hold the same samples: one of them speaks for all.
    speakers = {headers[process][0]: process for process in reversed(range(len(headers)))}
    _check_ranks(set(speakers), topology)
    values, positions = [], []
    for _, process in sorted(speakers.items()):
        count, padding = headers[process][2:4]
        values.append(parts[process][: count - padding])
        positions.append(places[process][: count - padding])
    return torch.cat(values)[torch.cat(positions).argsort(stable=True)].to(home)


def verify(topology: Topology, get_facts: Callable[[], dict[str, Any]]) -> None:
    """Raise on all ranks if they disagree on any fact, or if any cannot tell its own."""
    if topology.world_size == 1 and not has_process_group():
        get_facts()
        return
    _need_group(topology, "verify")
    failure, facts = None, {}
    try:
        facts = {"world size": topology.world_size, **get_facts()}
    except Exception as error:  # The other ranks must not be left waiting.
        failure = error
    reports = exchange((topology.rank, facts, failure and repr(failure)), topology)
    if failure is not None:
        raise failure
    for process, (_, _, message) in enumerate(reports):
        if message:
            raise RuntimeError(f"The loader cannot run on rank {process}: {message}")
    for name in dict.fromkeys(name for _, theirs, _ in reports for name in theirs):
        values = [theirs.get(name) for _, theirs, _ in reports]
        if name == ROWS and None in values:
            continue
        if (odd := next((p for p, v in enumerate(values) if v != values[0]), None)) is not None:
            raise RuntimeError(
                f"The ranks disagree on the loader's {name}: rank 0 has {str(values[0])[:200]}, "
                f"and rank {odd} has {str(values[odd])[:200]}. They would repeat some samples and "
                "lose others. Build the loader from the same data, arguments and seed on every "
                "rank, and load the same state on all of them."
                + (" If each is meant to hold its own, pass shard=False." if name == ROWS else "")
            )
    _check_ranks({rank for rank, _, _ in reports}, topology)


def gather_state(state: dict[str, Any], topology: Topology, join: Joiner) -> dict[str, Any]:
    """One state that every rank can load, or each rank's own if `join` returns None.

    One process gets the states and joins them, so the others are sent only the result.
    """
    if topology.world_size == 1:
        return state
    _need_group(topology, "gather_state")
    own = (topology.rank, state["step"], derive_key(state[RECORD]))
    ranks, steps, checksums = zip(*exchange(own, topology), strict=True)
    if len(set(checksums)) == 1:
        return state
    # Processes that share a replica have the same state: the first of them speaks for all.
    speakers = dict(sorted(zip(ranks, range(len(ranks)), strict=True), reverse=True))
    in_order = [speakers[rank] for rank in sorted(speakers)]

    def joined(states: list[Any]) -> dict[str, Any] | None:
        found = join([decode(states[process]) for process in in_order])
        return found and encode(found)

    # A custom sampler can be looked up ahead of its place, but not always behind it.
    slowest = min(in_order, key=lambda process: steps[process])
    speaks = speakers[topology.rank] == dist.get_rank(topology.group)
    return combine(state if speaks else None, joined, topology.group, slowest) or state


def combine(
    value: Any,
    function: Callable[[list[Any]], T],
    group: "dist.ProcessGroup | None" = None,
    root: int = 0,
) -> T:
    """What `function` makes of every process's `value`. It runs in the group's process `root`.

    If it raises, all processes do.
    """
    is_root = dist.get_rank(group) == root
    root = root if group is None else dist.get_global_rank(group, root)
    values = [None] * dist.get_world_size(group) if is_root else None
    dist.gather_object(value, values, root, group)
    outcome: list[Any] = [None, None]
    failure = None
    try:
        outcome[0] = None if values is None else function(values)
    except Exception as error:  # The other processes must not be left waiting.
        failure = error
        is_ours = type(error) is StateError
        outcome[1] = error if is_ours else RuntimeError(f"Rank {root} has raised {error!r}.")
    dist.broadcast_object_list(outcome, root, group)
    if outcome[1] is not None:
        raise failure or outcome[1]
    result: T = outcome[0]
    return result


def exchange(value: Any, topology: Topology) -> list[Any]:
    """Every process's `value`."""
    values: list[Any] = [None] * dist.get_world_size(topology.group)
    dist.all_gather_object(values, value, group=topology.group)
    return values


def _device_for(tensor: torch.Tensor, topology: Topology) -> torch.device:
    """The tensor's own device if the group can send from it. NCCL cannot from the CPU."""
    config = dist.get_backend_config(topology.group)
    kinds = [pair.partition(":")[0] for pair in config.split(",")]
    if tensor.device.type in kinds:
        return tensor.device
    if not torch.get_device_module(kinds[0]).is_available():
        raise RuntimeError(
            f"gather() got a tensor on {tensor.device.type}, but the process group ({config}) "
            f"sends only from {kinds[0]}, which this process does not have. Start the group with "
            'a backend for the CPU too, as in init_process_group("cpu:gloo,cuda:nccl").'
        )
    return torch.device(kinds[0])  # the current one, as for all_gather_object


def _all_gather(tensor: torch.Tensor, topology: Topology) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(topology.group))]
    dist.all_gather(parts, tensor, group=topology.group)
    return parts


def _need_group(topology: Topology, what: str) -> None:
    if not has_process_group():
        raise RuntimeError(
            f"{what}() talks to the other {topology.world_size - 1} rank(s), which takes a process "
            "group. Call torch.distributed.init_process_group() first."
        )


def _check_rows(headers: list[list[int]]) -> None:
    for rank, rows, count, *_ in headers:
        if rows != count:
            got = "a scalar" if rows < 0 else f"{rows} rows"
            raise ValueError(
                f"gather() takes one row for each sample of the last batch, padding included, but "
                f'rank {rank} passed {got} for {count} samples. For a loss, use reduction="none".'
            )


def _check_ranks(found: set[int], topology: Topology) -> None:
    if missing := sorted(set(range(topology.world_size)) - found):
        raise RuntimeError(
            f"No process has data rank {missing[0]} of {topology.world_size}, so its samples go "
            "unread. Give each process its own rank in the loader's topology."
        )
