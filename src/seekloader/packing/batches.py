"""What a pack is, and the batch of packs that keeps a model's attention inside each document."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # documented for extending

NO_LOSS = -100
"""The label that torch's cross entropy ignores."""
LOSS_MASKS = ("assistant_masks", "completion_mask")  # of chat templates, and of TRL
PACK_KEYS = ("input_ids", "position_ids", "labels")
_ARRAYS = (Tensor, np.ndarray)
_MAX_BATCH_TOKENS = 2**31 - 1  # Flash attention counts them in 32 bits.


class Pack(dict[str, Any]):
    """A dict whose type tells `default_collate` to batch it with `collate_packs`."""

    __slots__ = ()

    def copy(self) -> "Pack":
        return Pack(self)

    def __or__(self, other: Any) -> "Pack":  # type: ignore[override]
        return Pack({**self, **other})

    def __ror__(self, other: Any) -> "Pack":  # type: ignore[override]
        return Pack({**other, **self})

    def __reduce__(self) -> tuple[Any, ...]:
        return Pack, (dict(self),)  # the form that `torch.load` takes with `weights_only`


def collate_packs(packs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Batch packs with their boundaries, so that `model(**batch)` keeps the documents apart.

    Loaders do this by default for what `pack` and `PackedDataset` give. Pass it as `collate_fn`
    for packs that have been stored in a table, or to another loader if they have been copied
    into plain dicts.

    Args:
        packs: Mappings with `input_ids`, `position_ids` and perhaps `labels`, as tensors, arrays
            or lists. Other keys are collated as torch does, but for `attention_mask`, which would
            hide the boundaries and is left out.

    Returns:
        Those keys, with shape (batch, length), and the keywords by which a model of transformers
        finds the documents: `use_cache`, `seq_idx`, `cu_seq_lens_q`, `cu_seq_lens_k`,
        `max_length_q` and `max_length_k`. All are tensors.

    Raises:
        ValueError: If the samples are not packs of one length, or have 2**31 tokens in all.

    Example::

        >>> batch = seekloader.collate_packs(list(seekloader.pack([[5, 6, 7], [8, 9, 10]], 4)))
        >>> batch["position_ids"].tolist()
        [[0, 1, 2, 0], [0, 1, 0, 1]]
        >>> batch["cu_seq_lens_q"].tolist()
        [0, 3, 4, 6, 8]
    """
    _check(packs)
    batch = {}
    for key in packs[0]:
        if key in PACK_KEYS:
            batch[key] = default_collate([_as_tokens(pack[key]) for pack in packs])
        elif key != "attention_mask":
            batch[key] = default_collate([pack[key] for pack in packs])
    return batch | boundaries(batch["position_ids"])


def boundaries(position_ids: Tensor) -> dict[str, Tensor]:
    """Where the documents of a batch begin, in each form that transformers looks for."""
    starts = position_ids == 0
    starts[:, 0] = True
    firsts = starts.flatten().nonzero().flatten()
    edges = torch.cat([firsts, firsts.new_tensor([starts.numel()])]).int()
    longest = edges.diff().max()
    return {
        # Eager and SDPA attention go by `position_ids`, but only in a call that makes no cache.
        "use_cache": starts.new_zeros(()),
        # The kernels of convolutions and state-space layers.
        "seq_idx": starts.cumsum(1, dtype=torch.int32) - 1,
        # Flash attention, which takes the whole batch as one row.
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def is_pack(sample: Any) -> bool:
    """Whether it is a pack, or has the very form of one, as after a stay in a table."""
    if isinstance(sample, Pack):
        return True
    if not isinstance(sample, Mapping) or any(sample.get(key) is None for key in PACK_KEYS):
        return False
    try:
        ids, positions, labels = (_as_tokens(sample[key]) for key in PACK_KEYS)
    except (TypeError, ValueError, RuntimeError):
        return False
    if not (ids.dim() == 1 and len(ids) and ids.shape == positions.shape == labels.shape):
        return False
    starts = positions == 0
    counts_up = starts[0] and (starts[1:] | (positions.diff() == 1)).all()
    unpadded = (mask := sample.get("attention_mask")) is None or _is_all_ones(mask)
    return bool(counts_up and (labels[starts] == NO_LOSS).all() and unpadded)


def _is_all_ones(mask: Any) -> bool:
    values = torch.as_tensor(mask)
    return values.dim() == 1 and bool((values == 1).all())


def is_copy_of_pack(sample: dict[Any, Any]) -> bool:
    """Whether a plain dict has a pack's arrays in a pack's order, as `{**pack}` has.

    Our loader gives torch's very batches for anyone else's samples, so this is strict.
    """
    keys = tuple(key for key in sample if key in PACK_KEYS and isinstance(sample[key], _ARRAYS))
    return keys == PACK_KEYS and "attention_mask" not in sample and is_pack(sample)


def holds_pack(samples: Sequence[Any]) -> bool:
    """For a batch that begins with a plain dict, whose keys alone torch would collate."""
    first = samples[0]
    if "input_ids" not in first:
        return False
    others = (row for row in samples if type(row) is dict and "position_ids" in row)
    suspects = [first] if "position_ids" in first else others
    return Pack in map(type, samples) or any(map(is_copy_of_pack, suspects))


def _check(packs: Sequence[Any]) -> None:
    if not len(packs) or not all(
        isinstance(pack, Mapping) and "input_ids" in pack and "position_ids" in pack
        for pack in packs
    ):
        raise ValueError(
            "A batch of packs needs a list of samples that all have input_ids and position_ids. "
            "Make them with seekloader.pack() or PackedDataset, for every source of a mixture."
        )
    if len({"labels" in pack for pack in packs}) > 1:
        raise ValueError("Only some of this batch's packs have labels. Give them to all or none.")
    lengths = {len(pack[key]) for pack in packs for key in PACK_KEYS if key in pack}
    if len(lengths) > 1:
        raise ValueError(
            f"The packs of a batch must be equally long, but these have {min(lengths)} to "
            f"{max(lengths)} tokens. Pack all sources to one length."
        )
    if (tokens := len(packs) * lengths.pop()) > _MAX_BATCH_TOKENS:
        raise ValueError(
            f"A batch of packs holds at most {_MAX_BATCH_TOKENS:,} tokens, but this one has "
            f"{tokens:,}. Lower the batch size."
        )


def _as_tokens(values: Any) -> Tensor:
    # A table may have narrowed them, and a default device has no say in what a loader gives.
    return (values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")).long()


def _collate_by_default(packs: Sequence[Pack], *, collate_fn_map: Any = None) -> dict[str, Any]:
    return collate_packs(packs)


# No loader can know beforehand that a stream gives packs, so it goes by each sample's type. That
# also holds for torch's own loader.
default_collate_fn_map[Pack] = _collate_by_default
torch.serialization.add_safe_globals([Pack])
