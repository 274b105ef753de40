"""webdataset's pipelines resume by replay, and one that cannot raises when it is saved."""

import random
from itertools import islice

import pytest
import webdataset as wds
from torch.utils import data

from seekloader import DataLoader, StateError, describe
from tests.support.data import take
from tests.support.streams import check_resumes, rows_of

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("shards") / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with wds.TarWriter(path) as tar:
            for row in range(6 * number, 6 * number + 6):
                tar.write({"__key__": f"{row:03}", "cls": row})
    return paths


def rows(shards, **shuffle):
    pipeline = wds.WebDataset(shards, shardshuffle=False).shuffle(8, **shuffle)
    return pipeline.decode().map(lambda sample: sample["cls"])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [{"seed": 3}, {"rng": random}])
def test_a_seeded_pipeline_resumes_as_an_unbroken_run(shards, workers, shuffle):
    def make(kind=DataLoader):
        return kind(rows(shards, **shuffle), 3, num_workers=workers)

    seen = check_resumes(make, 2, lambda steps: [2, 10])
    assert sorted(rows_of(seen, 1)) == list(range(24))
    if "seed" in shuffle:
        assert [step[0] for step in seen[:8]] == take(make(data.DataLoader))


@pytest.mark.parametrize(
    ("stream", "fix"),
    [
        (rows, "shuffle.. has no seed"),
        (lambda urls: wds.RoundRobin([rows(urls)]), "shuffle.. has no seed"),
        (lambda urls: wds.WebDataset(urls, resampled=True, shardshuffle=False), "deterministic"),
    ],
)
def test_a_pipeline_seeded_by_the_clock_raises_when_it_is_saved(shards, stream, fix):
    loader = DataLoader(stream(shards), 3, collate_fn=len)
    batches = iter(loader)
    next(batches), next(batches)
    with pytest.raises(StateError, match=f"cannot be resumed.*{fix}"):
        loader.state_dict()
    assert any("cannot be resumed" in problem for problem in describe(loader).problems)
    by_hand = DataLoader(stream(shards), 3, collate_fn=len, auto_commit=False)
    assert list(islice(by_hand, 3)) == [3] * 3
