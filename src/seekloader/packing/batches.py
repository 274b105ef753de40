"""What a pack is, and the batch of packs that keeps a model's attention inside each document."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map  # documented for extending

NO_LOSS = -100
"""The label that torch's cross entropy ignores."""
LOSS_MASKS = ("assistant_masks", "completion_mask")  # of chat templates, and of TRL
PACK_KEYS = ("input_ids", "position_ids", "labels")
_MAX_BATCH_TOKENS = 2**31 - 1  # Flash attention counts them in 32 bits.
_PACKED: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""By their `id`, the packs' living tensors of tokens and positions, which a copy still holds."""


class Pack(dict[str, Any]):
    """A dict whose type tells `default_collate` to batch it with `collate_packs`."""

    __slots__ = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for part in (self.get("input_ids"), self.get("position_ids")):
            if isinstance(part, Tensor):
                _PACKED[id(part)] = part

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

    Loaders do this by default for what `pack` and `PackedDataset` give, and for copies of that.
    Pass it as `collate_fn` to another loader than ours for packs that have been stored in a table.

    Args:
        packs: Mappings with `input_ids`, `position_ids` and perhaps `labels`, as tensors, arrays
            or lists. Labels that copy the tokens get -100 on each piece's first. Other keys are
            collated as torch does, but for a flat `attention_mask`, which would hide the
            boundaries and is left out.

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
        elif key != "attention_mask" or np.ndim(packs[0][key]) > 1:
            batch[key] = default_collate([pack[key] for pack in packs])
    ids, positions, labels = batch["input_ids"], batch["position_ids"], batch.get("labels")
    # A pack's own labels never begin with a token. These would train across the boundaries.
    is_relabelled = labels is not None and labels.shape == ids.shape and labels[:, 0].max() >= 0
    if is_relabelled and ((batch["labels"] == ids) | (batch["labels"] == NO_LOSS)).all():
        batch["labels"].masked_fill_(positions == positions.min(), NO_LOSS)
    return batch | boundaries(positions)


def boundaries(position_ids: Tensor) -> dict[str, Tensor]:
    """Where the documents of a batch begin, in each form that transformers looks for."""
    starts = position_ids == position_ids.min()  # Some models count from another number than 0.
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


def is_from_pack(sample: Any) -> bool:
    """Whether it is a `Pack`, or a mapping with a pack's very tensors or slices of them."""
    if isinstance(sample, Pack):
        return True
    if not (_PACKED and isinstance(sample, Mapping) and "input_ids" in sample):
        return False
    ids, positions = sample["input_ids"], sample.get("position_ids")
    parts = [part for part in (ids, positions) if isinstance(part, Tensor)]
    is_known = any(id(part) in _PACKED or id(part._base) in _PACKED for part in parts)
    # One that has been given another shape is laid out for a model that we do not know.
    return is_known and all(part.dim() == 1 for part in parts)


def as_pack(sample: Any) -> Any:
    """A `Pack` for a plain copy of one, before it goes to where its tensors are not known."""
    return Pack(sample) if type(sample) is dict and is_from_pack(sample) else sample


def copies_in(value: Any, depth: int = 4) -> list[Pack]:
    """A `Pack` for each other mapping in it that is known only by its tensors.

    Pickled beside it, they make those tensors known where they arrive.
    """
    if not (_PACKED and depth and isinstance(value, Mapping | tuple | list)):
        return []
    if is_from_pack(value):
        return [] if isinstance(value, Pack) else [Pack(value)]
    parts = value.values() if isinstance(value, Mapping) else value
    return [copy for part in parts if type(part) is not int for copy in copies_in(part, depth - 1)]


def is_pack(sample: Any) -> bool:
    """Whether it has a pack's three keys, in a pack's form, as also after a stay in a table.

    Positions count up from 0 in each piece, where labels begin with -100.
    """
    if not isinstance(sample, Mapping) or any(sample.get(key) is None for key in PACK_KEYS):
        return False
    try:
        ids, positions, labels = (_as_tokens(sample[key]) for key in PACK_KEYS)
        mask = _as_tokens([1] if sample.get("attention_mask") is None else sample["attention_mask"])
    except (TypeError, ValueError, RuntimeError):
        return False
    if not (ids.dim() == 1 and len(ids) and ids.shape == positions.shape == labels.shape):
        return False
    starts = positions == positions.min()
    if not (labels[starts] == NO_LOSS).all():
        return False
    if is_from_pack(sample):
        return True
    if positions[0] != 0 or not ((positions[1:] == 0) | (positions.diff() == 1)).all():
        return False
    if mask.dim() != 1 or not len(mask) or mask[0] != 1 or mask.max() != 1:
        return False
    return bool(mask.all()) or _starts_over(positions)


def _starts_over(positions: Any) -> bool:
    """Whether a second piece counts up, as the zeros that pad a single example do not."""
    try:
        return int(positions[-1]) != len(positions) - 1 and 1 in positions[2:]
    except (IndexError, KeyError, TypeError, ValueError, RuntimeError):  # They are not flat.
        return False


def holds_pack(samples: Sequence[Any]) -> bool:
    """For a batch that begins with a mapping with `input_ids`, which torch would collate.

    A row that has been stored shows only by its form. Our loader gives torch's very batches for
    single examples, so a row of one piece must also have a pack's keys in their order. One with
    padding or with no labels may be someone else's pair of texts, for an encoder.
    """
    if Pack in map(type, samples) or (_PACKED and any(map(is_from_pack, samples))):
        return True
    first = samples[0]
    in_order = tuple(key for key in first if key in PACK_KEYS) == PACK_KEYS
    if in_order and "attention_mask" not in first and is_pack(first):
        return True
    rows = (row for row in samples if isinstance(row, Mapping) and "position_ids" in row)
    alike = [row for row in rows if _starts_over(row["position_ids"]) and is_pack(row)]
    masks = (row["attention_mask"] for row in samples if row.get("attention_mask") is not None)
    return bool(alike) and all(_as_tokens(mask).all() for mask in masks)


def refuse_lost_positions(samples: Sequence[Any]) -> None:
    if any(is_from_pack(sample) and "position_ids" not in sample for sample in samples):
        raise ValueError(
            "These packs have lost their position_ids, so their documents would attend to each "
            "other. Keep that key when you rebuild a pack. To train across the boundaries on "
            'purpose, put pack["input_ids"].clone() into a new dict.'
        )


def _check(packs: Sequence[Any]) -> None:
    if not len(packs) or not all(
        isinstance(pack, Mapping) and "input_ids" in pack and "position_ids" in pack
        for pack in packs
    ):
        refuse_lost_positions(packs)
        raise ValueError(
            "A batch of packs needs a list of samples that all have input_ids and position_ids. "
            "Make them with seekloader.pack() or PackedDataset, for every source of a mixture."
        )
    if len({"labels" in pack for pack in packs}) > 1:
        raise ValueError("Only some of this batch's packs have labels. Give them to all or none.")
    lengths = {len(pack[key]) for pack in packs for key in ("input_ids", "position_ids")}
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
    if type(values) is Tensor and values.dtype is torch.int64:
        return values
    # A table may have narrowed them, and a default device has no say in what a loader gives.
    tokens = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    return tokens if tokens.is_floating_point() else tokens.long()


def _collate_by_default(packs: Sequence[Any], *, collate_fn_map: Any = None) -> dict[str, Any]:
    return collate_packs(packs)


class _ByContent(type):
    def __instancecheck__(cls, sample: Any) -> bool:
        return is_from_pack(sample)


class _FromPack(metaclass=_ByContent):
    """As a type, what `is_from_pack` accepts. No other sample's way through torch changes."""


# No loader can know beforehand that a stream gives packs, so it goes by each sample. That also
# holds for torch's own loader.
default_collate_fn_map[Pack] = default_collate_fn_map[_FromPack] = _collate_by_default
torch.serialization.add_safe_globals([Pack])
