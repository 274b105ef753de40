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
    assert as_lists(pack(documents, 4, eos=1, pad=2, overlong="cut")) == [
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
        (next(pack([[5, 6], [7]], 4)), "packed already"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}, "packed already"),  # as TRL packs
        ({"input_ids": [1, 2], "completion_mask": [1]}, "completion_mask"),
        ({"input_ids": [1, 2], "assistant_masks": [0, -100]}, "assistant_masks"),
    ],
)
def test_a_bad_document_is_refused_by_its_number(packer, document, message):
    with pytest.raises((TypeError, ValueError), match=f"Document 1 .*{message}"):
        list(packer([[1], document], 4))


@BOTH
@pytest.mark.parametrize(
    "bad", [{"length": 0}, {"length": 2.0}, {"eos": -1}, {"pad": None}, {"overlong": "keep"}]
)
def test_bad_arguments_are_refused_at_the_call(packer, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        packer([[1]], **{"length": 4, **bad})


@BOTH
@pytest.mark.parametrize("length", [2**24 + 1, 2**31 - 1, 2**31])
def test_a_huge_pack_is_refused_by_a_stated_limit(packer, length):
    with pytest.raises(ValueError, match="at most 16777216"):
        packer([[1]], length)


@BOTH
@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
@pytest.mark.parametrize("convert", [list, torch.tensor, lambda mask: np.array(mask, bool)])
def test_a_loss_mask_is_honoured(packer, name, convert):
    ids = np.array([5, 6, 7, 8, 9], np.uint16)
    masked = {"input_ids": ids, name: convert([0, 0, 1, 0, 1])}
    (row,) = as_lists(packer([masked, {"input_ids": [3, 4], name: None}], 9, eos=EOS))
    assert row["labels"] == [-100, -100, 7, -100, 9, EOS, -100, 4, EOS]
    assert ids.tolist() == [5, 6, 7, 8, 9]


@BOTH
def test_a_token_is_trained_on_only_if_its_label_and_all_masks_agree(packer):
    masks = {"assistant_masks": [1, 1, 0, 1, 1], "completion_mask": [1, 1, 1, 0, 1]}
    (row,) = packer([{"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 7, 8, 2], **masks}], 5)
    assert row["labels"].tolist() == [-100, -100, -100, -100, 2]


def example(prompt, answer, form="completion_mask"):
    ids = list(range(100, 100 + prompt + answer))
    marks = [-100] * prompt + ids[prompt:] if form == "labels" else [0] * prompt + [1] * answer
    return {"input_ids": ids, form: marks}


def pack_whole(documents, length, **arguments):
    return pack(documents, length, whole=True, **arguments)


ALL = pytest.mark.parametrize("packer", [pack, pack_whole, PackedDataset])


@ALL
@pytest.mark.parametrize("form", ["labels", "assistant_masks", "completion_mask"])
@pytest.mark.parametrize(("prompt", "answer"), [(16, 6), (20, 1), (2, 20), (16, 1)])
def test_an_answer_that_would_lose_its_prompt_is_refused(packer, form, prompt, answer):
    with pytest.raises(ValueError, match=r'Document 1 has \d+ tokens.*prompt.*overlong="drop"'):
        list(packer([[7] * 16, example(prompt, answer, form)], 16))


def test_that_refusal_comes_as_early_as_the_example_is_read():
    with pytest.raises(ValueError, match="Document 0 has 17 tokens"):
        PackedDataset([example(10, 6)], 16, eos=EOS)
    unread = PackedDataset([example(16, 6)], 16, lengths=[22])
    for index in range(2):
        with pytest.raises(ValueError, match="Document 0 has 22 tokens"):
            unread[index]


def test_pack_does_not_cut_an_example_that_would_fit():
    documents = [example(4, 6), example(4, 6)]
    with pytest.raises(ValueError, match=r"Document 1 .*whole=True"):
        list(pack(documents, 16))
    assert as_lists(pack(documents, 16, whole=True)) == as_lists(PackedDataset(documents, 16))


@ALL
def test_a_cut_that_parts_no_answer_from_its_prompt_is_made(packer):
    ids = list(range(100, 122))
    for labels in (ids, [-100, *ids[1:]], [-100] * 4 + ids[4:10] + [-100] * 12):
        rows = list(packer([{"input_ids": ids, "labels": labels}], 16))
        assert torch.cat([row["input_ids"] for row in rows])[:22].tolist() == ids


@ALL
@pytest.mark.parametrize(("overlong", "kept"), [("cut", 22), ("shorten", 16), ("drop", 0)])
def test_the_user_may_choose_what_becomes_of_an_overlong_example(packer, overlong, kept):
    documents = [[7] * 15, example(12, 10), [8] * 3]
    rows = list(packer(documents, 16, eos=EOS, overlong=overlong))
    ids, labels = (torch.cat([row[key] for row in rows]) for key in ("input_ids", "labels"))
    assert ids[ids >= 100].tolist() == list(range(100, 100 + kept))
    assert labels[labels >= 100].tolist() == [t for t in range(112, 100 + kept) if t != 116]
    assert [(ids == token).sum() for token in (7, 8, EOS)] == [15, 3, 2 + (overlong == "cut")]


@given(
    lengths=st.lists(st.integers(0, 30), max_size=60),
    length=st.integers(1, 40),
    overlong=st.sampled_from([None, "cut", "shorten", "drop"]),
    packer=st.sampled_from([pack_whole, PackedDataset]),
)
def test_whole_documents_come_once(lengths, length, overlong, packer):
    documents = documents_of(lengths)
    rows = packer(documents, length, overlong=overlong)
    found = [piece for row in rows for piece in pieces_of(row, length)]
    if overlong == "drop":
        documents = [document for document in documents if len(document) <= length]
    elif overlong == "shorten":
        documents = [document[:length] for document in documents]
    wanted = [d[start : start + length] for d in documents for start in range(0, len(d), length)]
    assert sorted(found) == sorted(wanted)


def test_whole_packs_of_a_stream_are_well_filled_and_as_released():
    lengths = np.random.default_rng(0).lognormal(5.5, 0.9, 2000).clip(1, 4096).astype(int)
    packs = sum(1 for _ in pack((np.ones(size, int) for size in lengths), 4096, whole=True))
    assert 1 - lengths.sum() / (4096 * packs) < 0.03
    # Saved states depend on these: never change them.
    rows = pack(documents_of([7, 6, 9, 8, 6, 7, 9, 6, 8, 3, 4, 1, 2]), 10, whole=True)
    numbers = [[piece[0] // 100 for piece in pieces_of(row, 10)] for row in rows]
    assert numbers == [[3], [1, 10], [2, 11], [7, 12], [4, 13], [5], [6], [8], [9]]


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


@pytest.mark.parametrize("packer", [pack, pack_whole])
def test_pack_reads_no_further_than_it_must(packer):
    numbers = count(2)
    assert len(list(islice(packer(([n, n] for n in numbers), 4), 3))) == 3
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
