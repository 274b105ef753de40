"""The fingerprint of rows that lie in Hugging Face, Arrow and pandas tables."""

import random

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from seekloader.tables.rows import fingerprint
from tests.support.ranks import run_apart
from tests.support.tables import Holder, files


def rows_of(dataset):
    return fingerprint(dataset)


def table(rows, root="/data"):
    images = [{"bytes": None, "path": path} for path in files(rows, root)]
    return {"label": [row % 2 for row in rows], "image": images}


KINDS = {
    "datasets": lambda columns: datasets.Dataset.from_dict(columns),
    "wrapped": lambda columns: Holder(rows=datasets.Dataset.from_dict(columns)),
    "arrow": lambda columns: Holder(rows=pa.table(columns)),
    "pandas": lambda columns: Holder(rows=pd.DataFrame(columns)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_follows_the_rows_and_not_their_folder(kind):
    tables = table(range(500)), table(range(500), "/moved"), table(range(499, -1, -1))
    here, moved, backwards = run_apart(lambda: [rows_of(KINDS[kind](each)) for each in tables])
    assert None is not here == moved != backwards


def test_it_follows_a_hugging_face_datasets_selection_and_not_its_transforms():
    def run():
        rows = datasets.Dataset.from_dict({"ids": [[row, 1, 2] for row in range(300)]})
        same = [
            rows.with_transform(lambda batch: 1 / 0),
            rows.map(lambda _: {"noise": random.random()}),
            rows.select([*range(1, 300), 0]).select([299, *range(299)]),
        ]
        other = [rows.shuffle(seed=1), rows.shuffle(seed=2), rows.shard(2, 0), rows.shard(2, 1)]
        return [[rows_of(each) for each in group] for group in ([rows, *same], [rows, *other])]

    same, other = run_apart(run)
    assert len(set(same)) == 1
    assert len(set(other)) == 5
