"""`describe`, `check` and `inspect` on sharded streams."""

import itertools
import json

import pytest
import torch.distributed as dist

from seekloader import DataLoader, ShardedStream, check_loader, describe
from seekloader.tools.cli.main import main
from tests.support.shards import count_up, loader_of, simulate, stream_of

SIZES = [17, 0, 30, 9, 22, 14, 1, 40]


def mixture():
    return ShardedStream.mix([stream_of(SIZES), stream_of([5, 6], first=10)], [3, 1])


def test_describe():
    found = describe(loader_of(mixture(), 4, 1, 2, in_order=False, seed=0))
    assert (found.resume, found.split_by, found.problems) == (
        "shards",
        ["seekloader.DataLoader"],
        [],
    )
    assert "one shard again for each lane" in str(found)
    assert "no process group" in describe(loader_of(stream_of(SIZES), 4, 1, 2)).problems[0]


@pytest.mark.parametrize(
    ("make", "note"),
    [
        (lambda: DataLoader(stream_of(SIZES, window=8), 4), "as padding"),
        (lambda: DataLoader(stream_of(SIZES, shuffle=False), 4, drop_last=True), ""),
        (lambda: DataLoader(mixture(), 4), "endless"),
    ],
    ids=["padded", "dropped", "mixed"],
)
def test_check_finds_nothing_wrong_and_resumes_on_other_ranks(make, note):
    report = check_loader(make, key=int)
    assert report.ok and note in str(report) and "refuses" not in str(report), report


def test_check_finds_a_read_that_splits_the_data_once_more():
    def read(shard):
        return itertools.islice(count_up(shard), dist.get_rank(), None, dist.get_world_size())

    (finding,) = check_loader(lambda: DataLoader(stream_of(SIZES, read), 4), key=int).findings
    assert finding.kind == "refused" and "read" in finding.cause + finding.fix
    report = check_loader(lambda: DataLoader(stream_of(SIZES, read), 4, tail="exact"), key=int)
    assert "missing" in [finding.kind for finding in report.findings]


def test_inspect(tmp_path, capsys):
    path = tmp_path / "state.json"
    path.write_text(json.dumps(simulate(mixture, 2, 4, 5).states[1]))
    assert main(["inspect", str(path), "--step", "2"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    for words in ("10 shards", "2, with places from 1 of 2 rank(s)", "[30, 10]", "loader.skip()"):
        assert words in text
