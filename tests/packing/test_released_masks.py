"""States that were saved in mid-epoch by the releases whose packs ignored masks."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from seekloader import StateError, pack
from seekloader.packing.unmasked import MASKED
from tests.packing.masked_streams import LOADERS, packs, tokens

CASES = json.loads(Path(__file__).with_name("masked_streams.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.*so it is replayed")


def resumed(name, state, read=packs):
    loader = LOADERS[name.partition(", ")[2]](read)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("name", CASES)
def test_it_goes_on_with_the_unseen_packs_and_masks_their_prompts(name):
    loader = resumed(name, CASES[name]["state"])
    batches = list(islice(loader, 3))
    batches += resumed(name, loader.state_dict())
    assert tokens(batches) == CASES[name]["rest"]
    wanted = {tokens([row])[0]: row["labels"].tolist() for n in range(4) for row in packs(n)}
    for batch in batches:
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            assert labels.tolist() == wanted[tokens([{"input_ids": ids}])[0]]


@pytest.mark.parametrize("name", CASES)
def test_other_documents_are_still_refused(name):
    with pytest.raises(StateError, match="does not give the samples"):
        list(resumed(name, CASES[name]["state"], partial(packs, first=2)))


def test_it_may_go_on_at_another_batch_size():
    case = CASES[name := "format 3, stream"]
    loader = resumed(name, case["state"])
    loader.batch_size = 3
    batches = list(islice(loader, 3))
    batches += resumed(name, loader.state_dict())
    assert " ".join(tokens(batches)) == " ".join(case["rest"])


def test_the_record_of_a_packs_masks_goes_with_the_pack():
    (row,) = pack([{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}], 4)
    key = id(row["labels"])
    assert key in MASKED
    del row
    assert key not in MASKED
