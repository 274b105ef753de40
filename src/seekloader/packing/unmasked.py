"""The labels that a pack would have without its documents' masks.

Earlier releases ignored `assistant_masks` and `completion_mask`, so the fingerprints in their
states are of those labels. A resume accepts either. The record goes by the tensor of labels, which
is still the same after `{**pack}` or a Hugging Face stream.
"""

import weakref

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

MASKED: dict[int, tuple[NDArray[np.int64], NDArray[np.bool_]]] = {}
"""By the `id` of each living tensor of labels with masks: its tokens, and those that are masked."""


def note_masked(labels: Tensor, ids: NDArray[np.int64], masked: NDArray[np.bool_]) -> None:
    MASKED[id(labels)] = ids, masked
    weakref.finalize(labels, MASKED.pop, id(labels))


def unmasked(tensor: Tensor) -> NDArray[np.int64] | None:
    """None unless it is the labels of a pack with masks."""
    if (found := MASKED.get(id(tensor))) is None:
        return None
    ids, masked = found
    return np.where(masked, ids, tensor.numpy())
