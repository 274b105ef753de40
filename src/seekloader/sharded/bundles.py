"""Samples on their way from a worker. Sending a small tensor costs far more than copying it."""

from typing import Any, NamedTuple

import torch

_SMALL = 2**16  # bytes


class _Columns(NamedTuple):
    keys: tuple[Any, ...] | None
    """None if the samples are tuples."""
    columns: list[Any]


def bundle(samples: list[Any]) -> Any:
    """`samples`, with the small tensors that they have alike stacked into one."""
    first = samples[0] if len(samples) > 1 else None
    kind = type(first)
    if first is None or any(type(sample) is not kind for sample in samples):
        return samples
    if kind is torch.Tensor and first.layout is torch.strided and not first.is_nested:
        alike = first.nbytes <= _SMALL and all(_is_like(first, sample) for sample in samples)
        return torch.stack(samples) if alike else samples
    if kind is dict and first and all(list(sample) == list(first) for sample in samples):
        return _Columns(tuple(first), [bundle([s[key] for s in samples]) for key in first])
    if kind is tuple and first and all(len(sample) == len(first) for sample in samples):
        return _Columns(None, [bundle(list(column)) for column in zip(*samples, strict=True)])
    return samples


def unbundle(bundled: Any) -> list[Any]:
    if type(bundled) is not _Columns:
        return list(bundled)
    rows = zip(*map(unbundle, bundled.columns), strict=True)
    keys = bundled.keys
    return list(rows) if keys is None else [dict(zip(keys, row, strict=True)) for row in rows]


def _is_like(first: torch.Tensor, other: torch.Tensor) -> bool:
    plain = other.is_cpu and other.layout is torch.strided and not other.is_nested
    plain = plain and not (other.requires_grad or other.is_quantized or vars(other))
    return (
        plain and other.is_contiguous() and (other.dtype, other.shape) == (first.dtype, first.shape)
    )
