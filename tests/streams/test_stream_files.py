"""A stream with no state that holds an open file, after a pass that was left early."""

import csv
import gzip
import io
import random
from contextlib import ExitStack

import pytest
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.support.data import flat, take

PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Holds(data.IterableDataset):
    def __init__(self, read, **attributes):
        vars(self).update(attributes, read=read)

    def __iter__(self):
        return map(int, self.read(self))


@pytest.fixture(params=[18, 5000], ids=["in one buffer", "long"])
def opened(request, tmp_path):
    text = "".join(f"{row}\n" for row in range(request.param)).encode()
    (tmp_path / "rows").write_bytes(text)
    (tmp_path / "rows.gz").write_bytes(gzip.compress(text))
    with ExitStack() as stack:
        yield lambda mode="rt", how=open: stack.enter_context(
            how(tmp_path / ("rows" if how is open else "rows.gz"), mode)
        )


def lines(it):
    return (line for line in it.file)


def cycles(it):
    while True:
        yield from lines(it)
        it.file.seek(0)


def cells(it):
    return (row[0] for row in it.reader)


@pytest.mark.parametrize("arguments", [{}, PERSISTENT])
def test_one_that_reads_on_raises(opened, arguments):
    for stream in (
        Holds(lines, file=opened()),
        Holds(cycles, file=opened()),
        Holds(lines, file=opened("rb")),
        Holds(lines, file=opened("rt", gzip.open)),
        Holds(lambda it: iter(it.file.readline, ""), file=opened()),
        Holds(cells, reader=csv.reader(opened())),
        Holds(cells, reader=csv.DictReader(opened(), [0])),
    ):
        loader = DataLoader(stream, 4, **arguments)
        assert flat(take(loader, 2)) == list(range(8))
        with pytest.raises(StateError, match=r"reads on in .*rows.*state_dict"):
            take(loader, 2)
    loader = DataLoader(Holds(lines, file=opened()), 4, checks=False)
    assert take(loader, 2) + take(loader, 1) == [[0, 1, 2, 3], [4, 5, 6, 7], [12, 13, 14, 15]]


def starts_over(it):
    it.file.seek(0)
    it.passes = getattr(it, "passes", 0) + 1
    rows = cells(it) if hasattr(it, "reader") else lines(it)
    return (int(row) + 100 * it.passes for row in rows)


def after_other_rows(it):
    it.starts = getattr(it, "starts", 0) + 1
    yield from random.Random(it.starts).sample(range(6), 6)
    yield from starts_over(it)


def rewinds(it):
    it.file.rewind()  # It does not call the file's own `seek`.
    it.passes = getattr(it, "passes", 0) + 1
    return (int(row) + 100 * it.passes for row in it.file)


def keeps_a_log(it):
    it.passes = getattr(it, "passes", 0) + 1
    for row in range(100 * it.passes, 100 * it.passes + 18):
        print(row, file=it.file)
        yield row


def from_its_offset(it):
    it.file.seek(it.offset)
    while line := it.file.readline():
        it.offset = it.file.tell()
        yield line


def with_a_generator(file):
    def rows():
        while line := stream.file.readline():
            yield line

    return (stream := Holds(lambda it: it.rows, file=file, rows=rows()))


def test_one_that_loses_nothing_gives_torchs_rows(opened):
    for make in (
        lambda: Holds(starts_over, file=opened()),
        lambda: Holds(starts_over, file=opened("rb", gzip.open)),
        lambda: Holds(starts_over, file=(file := opened()), reader=csv.reader(file)),
        lambda: Holds(rewinds, file=opened("rb", gzip.open)),
        lambda: Holds(keeps_a_log, file=io.StringIO()),
        lambda: Holds(after_other_rows, file=opened()),
        lambda: Holds(from_its_offset, file=opened(), offset=0),
        lambda: with_a_generator(opened()),
    ):
        ours, theirs = DataLoader(make(), 4), data.DataLoader(make(), 4)
        for steps in (2, 3, 2):
            assert take(ours, steps) == take(theirs, steps)
        assert "seek" not in vars(ours.dataset.file)


def test_the_program_may_take_the_file_back_between_passes(opened):
    loader = DataLoader(Holds(lines, file=(file := opened())), 4)
    for _ in range(3):
        file.seek(0)
        next(file)  # a header
        assert flat(take(loader, 2)) == list(range(1, 9))


def test_a_look_and_a_whole_pass_lose_nothing(opened):
    loader = DataLoader(Holds(lines, file=opened()), 4)
    take(loader, 1)
    assert flat(take(loader))[:18] == list(range(18))
    assert take(loader) == []
