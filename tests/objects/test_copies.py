"""A copy for a look shares what is large, and nothing that is done to it reaches the original."""

import random

import numpy as np
import torch
from torch.utils import data

from seekloader import DataLoader
from seekloader.objects.copies import (
    Snapshot,
    as_is,
    copy_for_look,
    replaced,
    shallow,
    with_own_tables,
)
from seekloader.objects.walk import datasets_in
from tests.support.data import Rows, take

GENERATOR = random.Random(0)


class Table(data.Dataset):
    def __init__(self):
        self.rows, self.order = [object() for _ in range(4)], np.arange(4)


def test_each_kind_of_stand_in():
    parts = kept, thin, shuffled, swapped, other = [Table() for _ in range(5)]
    stand_ins = as_is(kept) | shallow(thin) | with_own_tables(shuffled) | replaced(swapped, None)
    copies = copy_for_look([*parts, torch.default_generator], stand_ins)
    assert copies[0] is kept
    assert copies[1] is not thin and copies[1].rows is thin.rows
    assert copies[2].rows is not shuffled.rows and copies[2].rows == shuffled.rows
    assert not np.shares_memory(copies[2].order, shuffled.order)
    assert copies[3] is None
    assert copies[4].rows != other.rows
    assert copies[5] is torch.default_generator


def test_a_snapshot_puts_tables_back_in_place():
    table = Table()
    rows, order, before = table.rows, table.order, list(table.rows)
    snapshot = Snapshot([table])
    rows.reverse()
    order[:], table.added = 0, 1
    assert {name for _, name in snapshot.changed()} == {"rows", "order", "added"}
    snapshot.put_back(snapshot.changed())
    assert table.rows is rows and rows == before and order.tolist() == [0, 1, 2, 3]
    assert not snapshot.changed()


def test_a_walk_meets_each_dataset_once():
    table = Table()
    table.parent = both = data.ChainDataset([])
    both.datasets = [table, table]
    assert datasets_in(both) == [both, table]


def test_a_preview_leaves_a_generator_that_a_sampler_both_holds_and_finds_in_its_module():
    class Holds:
        def __init__(self):
            self.generator = GENERATOR

        def __iter__(self):
            return iter(GENERATOR.sample(range(20), 20))

    def two_epochs(previews):
        GENERATOR.seed(0)
        loader = DataLoader(Rows(20), 5, sampler=Holds())
        first = take(loader)
        for _ in range(previews):
            take(loader.preview())
        return first, take(loader)

    assert two_epochs(previews=1) == two_epochs(previews=0)
