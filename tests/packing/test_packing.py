"""Packs against their definition, and the plan against plain best fit."""

import pickle
from collections import Counter
from itertools import count, islice, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from seekloader import DataLoader, PackedDataset, StateError, pack
from seekloader.orders.keys import derive_key
from tests.support.streams import Sized

EOS, PAD = 1, 0
LENGTHS = st.lists(st.integers(0, 30), max_size=25)
BOTH = pytest.mark.parametrize("packer", [pack, PackedDataset])


def documents_of(lengths):
    """Each token tells its document and its place."""
    return [[100 * (number + 1) + i for i in range(size)] for number, size in enumerate(lengths)]


def as_lists(packs):
    return [{name: values.tolist() for name, values in row.items()} for row in packs]


def pieces_of(row, length):
    """Check a pack's form, and return its pieces."""
    assert list(row) == ["input_ids", "position_ids", "labels"]
    assert {(values.dtype, values.shape) for values in row.values()} == {(torch.int64, (length,))}
    ids, positions, labels = (values.tolist() for values in row.values())
    edges = [place for place, position in enumerate(positions) if position == 0]
    pieces = [ids[start:stop] for start, stop in pairwise([*edges, length])]
    assert positions == [place for piece in pieces for place in range(len(piece))]
    assert labels == [t if i and t != PAD else -100 for p in pieces for i, t in enumerate(p)]
    return pieces[:-1] if set(pieces[-1]) == {PAD} else pieces


def test_a_small_example():
    documents = [[5, 6], {"input_ids": [7, 8, 9], "labels": [-100, -100, 9]}]
    assert as_lists(pack(documents, 4, eos=1, pad=2)) == [
        {"input_ids": [5, 6, 1, 7], "position_ids": [0, 1, 2, 0], "labels": [-100, 6, 1, -100]},
        {"input_ids": [8, 9, 1, 2], "position_ids": [0, 1, 2, 0], "labels": [-100, 9, 1, -100]},
    ]
    assert as_lists(PackedDataset(documents, 7, pad=2)) == [
        {
            "input_ids": [5, 6, 7, 8, 9, 2, 2],
            "position_ids": [0, 1, 0, 1, 2, 0, 1],
            "labels": [-100, 6, -100, -100, 9, -100, -100],
        }
    ]


@given(lengths=LENGTHS, length=st.integers(1, 20), eos=st.sampled_from([None, EOS]))
def test_pack_gives_every_token_in_order_and_pads_only_the_end(lengths, length, eos):
    documents = documents_of(lengths)
    whole = [document + [eos] * bool(eos) for document in documents]
    packs = list(pack(iter(documents), length, eos=eos))
    pieces = [piece for row in packs for piece in pieces_of(row, length)]
    tokens = [token for document in whole for token in document]
    assert [token for piece in pieces for token in piece] == tokens
    assert len(packs) == -(-len(tokens) // length)
    cuts = {0, *np.cumsum([len(document) for document in whole]), *range(0, len(tokens), length)}
    assert {0, *np.cumsum([len(piece) for piece in pieces])} == cuts
    assert documents == documents_of(lengths)


def best_fit(sizes, length):
    """The room left in each pack."""
    rooms = []
    for size in sorted(sizes, reverse=True):
        room = min((room for room in rooms if room >= size), default=length)
        if room < length:
            rooms.remove(room)
        rooms.append(room - size)
    return sorted(rooms)


@given(lengths=LENGTHS, length=st.integers(1, 40), eos=st.sampled_from([None, EOS]))
def test_a_packed_dataset_is_best_fit_and_cuts_only_long_documents(lengths, length, eos):
    documents = documents_of(lengths)
    whole = [document + [eos] * bool(eos) for document in documents]
    dataset = PackedDataset(documents, length, eos=eos)
    packs = [pieces_of(row, length) for row in dataset]
    found = Counter(
        (number, *piece)
        for index, pieces in enumerate(packs)
        for number, piece in zip(dataset.documents_at(index), pieces, strict=True)
    )
    assert found == Counter(
        (number, *document[start : start + length])
        for number, document in enumerate(whole)
        for start in range(0, len(document), length)
    )
    rooms = sorted(length - sum(map(len, pieces)) for pieces in packs)
    assert rooms == best_fit([len(piece) - 1 for piece in found], length)
    firsts = [dataset.documents_at(index)[0] for index in range(len(dataset))]
    assert firsts == sorted(firsts)


class Unread:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, number):
        raise AssertionError("read")


def planned(lengths, length, **arguments):
    dataset = PackedDataset(Unread(len(lengths)), length, lengths=lengths, **arguments)
    return [dataset.documents_at(index) for index in range(len(dataset))]


def test_log_normal_lengths_leave_under_half_a_percent_of_padding():
    lengths = np.random.default_rng(0).lognormal(5.5, 0.9, 100_000).clip(1, 4096).astype(int)
    packs = len(PackedDataset(Unread(len(lengths)), 4096, lengths=lengths))
    assert 0 <= 1 - lengths.sum() / (4096 * packs) < 0.005


def test_the_plan_is_as_released():
    """Saved positions depend on it: never change these values."""
    assert planned([3, 9, 4, 0, 2, 4, 19, 1, 4, 5, 2, 2], 8) == [
        [0, 9],
        [1],
        [1, 6, 8],
        [2, 5],
        [4, 7, 10, 11],
        [6],
        [6],
    ]
    lengths = (np.arange(20_000) * 7919 % 1009) ** 2 // 400
    assert derive_key(planned(lengths, 1024, eos=EOS)) == 9446779547488308541


@BOTH
@pytest.mark.parametrize(
    "convert",
    [
        *(tuple, bytes, torch.tensor, np.array),
        lambda tokens: np.array(tokens, np.uint16),
        lambda tokens: {"input_ids": tokens, "attention_mask": [1] * len(tokens), "text": "unused"},
        lambda tokens: {"input_ids": torch.tensor(tokens), "labels": np.array(tokens)},
    ],
)
def test_every_kind_of_document_gives_the_same_packs(packer, convert):
    documents = [[5, 6, 7], [], [8] * 9, [255]]
    found = packer([convert(tokens) for tokens in documents], 4, eos=70_000)
    assert as_lists(found) == as_lists(packer(documents, 4, eos=70_000))


@BOTH
@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("text", "flat sequence"),
        (7, "flat sequence"),
        (None, "flat sequence"),
        ([1.5], "flat sequence"),
        ([2**70], "flat sequence"),
        ([[1, 2]], "flat sequence"),
        (torch.ones(2), "flat sequence"),
        ({"input_ids": torch.ones(1, 2, dtype=torch.int64)}, "flat sequence"),
        ({"text": "a"}, "no input_ids"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids and 1 labels"),
        ({"input_ids": [1, 0], "attention_mask": torch.tensor([1, 0])}, "padding=False"),
    ],
)
def test_a_bad_document_is_refused_by_its_number(packer, document, message):
    with pytest.raises((TypeError, ValueError), match=f"Document 1 .*{message}"):
        list(packer([[1], document], 4))


@BOTH
@pytest.mark.parametrize("bad", [{"length": 0}, {"length": 2.0}, {"eos": -1}, {"pad": None}])
def test_bad_arguments_are_refused_at_the_call(packer, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        packer([[1]], **{"length": 4, **bad})


def test_what_does_not_fit_a_plan_is_refused():
    with pytest.raises(ValueError, match="2 entries, but there are 1"):
        PackedDataset([[1]], 4, lengths=[1, 1])
    with pytest.raises(ValueError, match=r"Document 1 has 2 tokens.* planned for 3"):
        PackedDataset([[1], [1, 2]], 8, lengths=[1, 3], eos=EOS)[0]
    with pytest.raises(ValueError, match="several PackedDatasets"):
        PackedDataset([[1]] * 4, 4, lengths=[2**62] * 4)
    for stream in (iter([[1]]), Sized(3)):
        with pytest.raises(TypeError, match=r"use seekloader\.pack"):
            PackedDataset(stream, 4)
    with pytest.raises(IndexError):
        PackedDataset([[1]], 4)[1]


def test_pack_reads_no_further_than_it_must():
    numbers = count(2)
    assert len(list(islice(pack(([n, n] for n in numbers), 4), 3))) == 3
    assert next(numbers) == 8


def test_a_packed_dataset_resumes_on_another_layout():
    dataset = PackedDataset(documents_of(range(40)), 32, eos=EOS)
    loader, unbroken = (DataLoader(dataset, 4, shuffle=True, seed=0) for _ in range(2))
    whole = torch.cat([batch["input_ids"] for batch in unbroken])
    first = [batch["input_ids"] for batch in islice(loader, 2)]
    resumed = DataLoader(pickle.loads(pickle.dumps(dataset)), 3, shuffle=True, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat(first + [batch["input_ids"] for batch in resumed]), whole)


def packs_loader(*parts):
    packed = [PackedDataset(part, 16) for part in parts]
    return DataLoader(packed[0] if len(parts) == 1 else ConcatDataset(packed), 4, shuffle=True)


def tokens_in(batches):
    return sorted(t for batch in batches for t in batch["input_ids"].flatten().tolist() if t != PAD)


@pytest.mark.parametrize("lengths", [[4] * 260, [1 + n * 7 % 13 for n in range(260)]])
def test_appended_documents_come_once_or_are_refused(lengths):
    documents = documents_of(lengths)
    everything = [token for document in documents for token in document]
    seen = tokens_in(islice(loader := packs_loader(documents[:201]), 5))
    for kept in (202, 260):
        with pytest.raises(StateError):
            packs_loader(documents[:kept]).load_state_dict(loader.state_dict(), appended=True)

    both = packs_loader(documents[:201], documents[201:])
    both.load_state_dict(loader.state_dict(), appended=True)
    assert sorted(seen + tokens_in(both)) == everything

    list(loader)
    (repacked := packs_loader(documents)).load_state_dict(loader.state_dict(), appended=True)
    assert tokens_in(repacked) == everything
