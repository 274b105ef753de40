"""A `seekloader.DataLoader` as torchtitan's `dataloader`, for training or for validation.

Torchtitan's trainer takes all of a step's microbatches before the step and saves after it, so the
loader's own place is the right one to save. Every process has a loader, in the middle of a pipeline
too, and those that share a data rank get the same microbatches.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from grain.python import ReadOptions
from torchtitan.components.data import (
    Collator,
    DatasetBuildContext,
    TextCollator,
    TextSequence,
    TrainingMicrobatch,
)
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.loss import IGNORE_INDEX

from seekloader import DataLoader, Driver, GatheredState, Topology
from seekloader.integrations.common import Loader, refuse_manual_commits, seeded, way_out
from seekloader.packing.batches import LOSS_MASKS

__all__ = ["TitanDataLoader"]

_START_OVER = 'To start the data over, add "dataloader" to exclude_from_loading.'


class TitanDataLoader(BaseDataLoader):  # type: ignore[misc]
    """Makes a microbatch of each of a loader's batches. Torchtitan builds it from its `Config`.

    Attributes:
        loader: The `seekloader.DataLoader`, for `skip`, `exclude`, `stats` and the like.

    Raises:
        TypeError: `Config.loader` has returned another kind of loader.
        ValueError: One of the loader's arguments contradicts torchtitan.

    Example::

        >>> def build(context):
        ...     packs = seekloader.PackedDataset(documents, context.max_context_length)
        ...     rows = context.num_tokens_per_microbatch // context.max_context_length
        ...     return seekloader.DataLoader(packs, rows, shuffle=True)
        >>> config.dataloader = TitanDataLoader.Config(loader=build)  # doctest: +SKIP
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        loader: Callable[[DatasetBuildContext], Loader]
        """Builds a loader over all the data, whose batch holds the rows of one microbatch."""
        collator: Collator.Config = field(default_factory=TextCollator.Config)
        """Torchtitan's own also takes packs, tokenizers' results and rows of token ids here."""
        seed: int = 42
        """The loader's own seed wins, and so does a checkpoint's."""
        repeat: bool = True
        """If False, the data ends after one epoch, at the same microbatch on all ranks."""
        num_tokens_per_train_step: int = -1
        """With `repeat=False`, the last step is filled up to this with microbatches that have no
        loss. Torchtitan cancels a step that it cannot finish."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **kwargs: Any,
    ) -> None:
        self.max_num_documents, self._repeats = config.max_num_documents, config.repeat
        self._context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=ReadOptions(),
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collator = config.collator.build(context=self._context)
        self._is_text = isinstance(self._collator, TextCollator)
        self._per_step = self._count_per_step(config, num_tokens_per_microbatch * dp_world_size)
        self.loader = config.loader(self._context)
        self._adopt(Topology(dp_rank, dp_world_size), config.seed)
        self._batches: Iterator[list[Any]] | None = None
        self._count = 0  # microbatches since the start or a load, both of which lie between steps

    def _count_per_step(self, config: Config, tokens_at_once: int) -> int:
        if config.num_tokens_per_train_step < 0:
            return 1
        count, rest = divmod(config.num_tokens_per_train_step, tokens_at_once)
        if rest or not count or not self._is_text:
            raise ValueError(
                f"num_tokens_per_train_step needs a TextCollator, and a multiple of the "
                f"{tokens_at_once} tokens that the data ranks take at once. Give it the value of "
                "training.num_tokens_per_train_step, or leave it out."
            )
        return count

    def _adopt(self, ranks: Topology, seed: int) -> None:
        if not isinstance(loader := self.loader, DataLoader):
            raise TypeError(
                f"Config.loader must return a seekloader.DataLoader, but gave a "
                f"{type(loader).__name__}."
            )
        refuse_manual_commits(loader, "torchtitan")
        Driver(loader).bind(seed=seed, topology=ranks, deal_streams=True, pad_streams=True)
        if loader.topology != ranks:
            raise ValueError(
                f"The loader or its sampler has {loader.topology}, but torchtitan has {ranks}. "
                "Leave topology= and any DistributedSampler out."
            )
        if loader.tail == "exact" and ranks.world_size > 1:
            raise ValueError(
                'With tail="exact", the ranks would take different numbers of steps and hang. '
                "Leave it out: padded text has no loss."
            )
        if Driver(loader).info.arguments.get("device") is not None:
            raise ValueError("Leave device= out: torchtitan moves each microbatch itself.")
        if loader.batch_sampler is None:
            raise ValueError("Give the loader a batch_size: the rows of one microbatch.")
        if not self._is_text and loader.batch_size != self._collator.num_rows_per_microbatch():
            raise ValueError(
                f"{type(self._collator).__name__} takes {self._collator.num_rows_per_microbatch()} "
                f"row(s) for a microbatch. Pass that as batch_size, not {loader.batch_size}."
            )
        home = str(getattr(loader.collate_fn, "__module__", "")).partition(".")[0]
        if loader.collate_fn is not list and home not in ("torch", "seekloader"):
            raise ValueError(
                "Torchtitan's collator takes the place of collate_fn, which would never be called. "
                "Do that work in transform=, or in a Collator for Config.collator."
            )
        # The collator pins its tensors itself, which a worker cannot do.
        loader.collate_fn, loader.pin_memory = list, False

    def __iter__(self) -> Self:
        """Itself, as with torchtitan's own loader: a second loop goes on where the first was."""
        return self

    def __next__(self) -> TrainingMicrobatch:
        if (rows := self._next_rows()) is not None:
            microbatch = self._collate(rows)
        elif self._count % self._per_step:
            microbatch = self._collator([_as_padding(_as_text([0, 0]))])
        else:
            raise StopIteration
        self._count += 1
        return microbatch

    def _next_rows(self) -> list[Any] | None:
        if self._batches is not None and (rows := next(self._batches, None)) is not None:
            return rows
        while self._repeats or self.loader.epoch == 0:
            is_whole, self._batches = self.loader.position == 0, iter(self.loader)
            if (rows := next(self._batches, None)) is not None:
                Driver(self.loader).mark_trained()
                return rows
            if is_whole:
                raise ValueError(
                    "An epoch of this loader has no batch. Give it more data, or leave drop_last "
                    "out."
                )
        return None

    def _collate(self, rows: list[Any]) -> TrainingMicrobatch:
        loader, batch = self.loader, Driver(self.loader).info.batch
        assert batch is not None
        if self._is_text:
            rows, real = [*map(_as_text, rows)], len(rows) - batch.padding
            rows[real:] = map(_as_padding, rows[real:])
            _check_limits(rows, self._context)
        if type(self._collator) is TextCollator or loader.rng is None:  # It draws nothing.
            return self._collator(rows)
        ranks = loader.topology
        with seeded(loader, batch.epoch, "collator", batch.step * ranks.world_size + ranks.rank):
            return self._collator(rows)

    def state_dict(self) -> dict[str, Any]:
        """Collective over all processes: one state, which loads at any data-parallel degree."""
        return GatheredState(self.loader).state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint.

        Raises:
            StateError: The resume would not be exact.
        """
        if state_dict:
            with way_out(_START_OVER):
                GatheredState(self.loader).load_state_dict(state_dict)
            self._batches, self._count = None, 0

    def close(self) -> None:
        """Stop the workers."""
        Driver(self.loader).close()


def _as_text(row: Any) -> TextSequence:
    """Torchtitan's trainer does not shift the labels, as the models of transformers do."""
    if isinstance(row, TextSequence):
        return row
    ids = np.asarray(row.get("input_ids") if isinstance(row, Mapping) else row)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise TypeError(
            "For a TextCollator, a row is a pack, a mapping with input_ids, a flat sequence of "
            f"token ids or a TextSequence, but this {type(row).__name__} is none of them. Tokenise "
            "it in transform=, or set Config.collator."
        )
    ids = ids.astype(np.int64)
    if not isinstance(row, Mapping):
        return TextSequence(input_ids=ids[:-1], labels=ids[1:])
    # A table fills in None for a column that only other rows have.
    row = {name: part for name, part in row.items() if part is not None}
    is_padding = np.asarray(row.get("attention_mask", np.ones(len(ids)))) == 0
    # Attention goes by the positions, so they start over after padding on the left.
    lead, counting = int(is_padding.argmin()) if len(ids) else 0, np.arange(len(ids))
    counting[lead:] -= lead
    positions = np.asarray(row.get("position_ids", counting), np.int64)
    targets = np.array(np.asarray(row.get("labels", ids)), np.int64)
    targets[is_padding | (positions == 0)] = IGNORE_INDEX
    for name in row.keys() & LOSS_MASKS:
        targets[np.asarray(row[name]) == 0] = IGNORE_INDEX
    # A pack's padding is a last piece of one repeated token, with no labels.
    last = slice(np.flatnonzero(positions == 0).max(initial=0), None)
    if (targets[last] == IGNORE_INDEX).all() and (ids[last] == ids[-1:]).all():
        is_padding[last] = True
    labels = np.full_like(ids, IGNORE_INDEX)
    labels[:-1] = targets[1:]
    labels[is_padding] = IGNORE_INDEX
    return TextSequence(input_ids=ids, labels=labels, positions=positions, padding_mask=is_padding)


def _as_padding(row: TextSequence) -> TextSequence:
    """A row that only keeps the ranks in step counts for neither the loss nor the routing."""
    size = len(row.input_ids)
    return replace(row, labels=np.full(size, IGNORE_INDEX), padding_mask=np.ones(size, bool))


def _check_limits(rows: list[TextSequence], context: DatasetBuildContext) -> None:
    """Torchtitan's own packing keeps to these, so its models take them for granted."""
    documents = 0
    for row in rows:
        positions = np.arange(len(row.input_ids)) if row.positions is None else row.positions
        positions = np.asarray(positions)
        if (longest := positions.max(initial=-1) + 1) > context.max_context_length:
            raise ValueError(
                f"A document has {longest} tokens, but max_context_length is "
                f"{context.max_context_length}. Pack or cut the rows to that length."
            )
        is_real = True if row.padding_mask is None else ~np.asarray(row.padding_mask, bool)
        documents += int(np.count_nonzero((positions == 0) & is_real))
    if context.max_num_documents is not None and documents > context.max_num_documents:
        raise ValueError(
            f"A microbatch has {documents} documents, but max_num_documents is "
            f"{context.max_num_documents}. Raise that limit, or filter out the shortest documents."
        )
