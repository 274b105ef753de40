"""Reading a document: its tokens, which of them are trained on, and where it may be cut."""

import reprlib
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seekloader.packing.batches import LOSS_MASKS, NO_LOSS

Tokens = NDArray[np.integer[Any]]


class Document(NamedTuple):
    ids: Tokens
    labels: Tokens
    masked: NDArray[np.bool_] | None = None
    """If it has masks, the tokens that have no label only because of those."""

    def loses_prompt(self, cut: int, eos: bool) -> bool:
        """Whether a cut before that token leaves masked tokens behind, and trained ones ahead."""
        if self.labels is self.ids:
            return False
        masked = self.labels == NO_LOSS
        # Nothing predicts a first token, so plain text often has no label there either.
        if self.masked is None and not masked[1:].any():
            return False
        return bool(masked[:cut].any() and (eos or not masked[cut:].all()))


def read_document(document: Any, number: int) -> Document:
    """Errors name it by its `number`."""
    if isinstance(document, list) or not isinstance(document, Mapping):
        ids = _tokens(document, number)
        return Document(ids, ids)
    if "input_ids" not in document:
        raise ValueError(
            f"Document {number} has no input_ids, only {reprlib.repr(list(document))}. Tokenise "
            "the documents before packing them."
        )
    ids, labels = _tokens(document["input_ids"], number), document.get("labels")
    labels = ids if labels is None else _tokens(labels, number)
    if len(labels) != len(ids):
        raise ValueError(
            f"Document {number} has {len(ids)} input_ids and {len(labels)} labels. Give each token "
            "a label, or -100 for none."
        )
    padding = document.get("attention_mask")
    if padding is not None and len(padding) and not (padding[0] and padding[-1]):
        raise ValueError(
            f"Document {number} is padded: its attention_mask holds zeros. The padding would be "
            "trained on as text. Tokenise with padding=False."
        )
    positions = document.get("position_ids")
    restarts = positions is not None and np.shape(positions) == ids.shape and 0 in positions[1:]
    if restarts or ((pieces := document.get("seq_lengths")) is not None and np.size(pieces) > 1):
        raise ValueError(
            f"Document {number} is packed already, by its position_ids or seq_lengths. As one "
            "document, its pieces would attend to each other. Pack the documents that it was made "
            "from."
        )
    masks, given = [name for name in LOSS_MASKS if document.get(name) is not None], labels
    for name in masks:
        trained = np.asarray(document[name])
        if trained.shape != ids.shape or not ((trained == 0) | (trained == 1)).all():
            raise ValueError(
                f"Document {number} has {len(ids)} input_ids, and its {name} is "
                f"{reprlib.repr(document[name])}. Give each token a 1 to train on it, or a 0."
            )
        labels = np.where(trained, labels.astype(np.int64), NO_LOSS)
    return Document(ids, labels, labels != given if masks else None)


def _tokens(values: Any, number: int) -> Tokens:
    try:
        if isinstance(values, list):  # Tokenizers give lists, and NumPy takes twice as long.
            return np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), np.int64)
        tokens = np.asarray(memoryview(values) if isinstance(values, bytes) else values)
        if tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not tokens.size):
            return tokens
    except (TypeError, ValueError, struct.error):
        pass
    raise TypeError(
        f"Document {number} holds {reprlib.repr(values)}, but a document is one flat sequence of "
        "integer token ids, or a mapping with input_ids."
    )
