"""A peek at a rank's last batch, where other ranks have one more."""

import pytest

from seekloader import DataLoader, Topology


@pytest.mark.parametrize("auto_commit", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_the_peek_does_not_end_the_epoch(named, auto_commit):
    keywords = {"topology": Topology(1, 2), "tail": "exact", "auto_commit": auto_commit}
    loader = DataLoader(range(5), 2, collate_fn=list, **keywords)
    peek = iter(loader)
    assert next(peek) == [1, 3]
    if named:
        loader.set_epoch(0)
    assert list(loader) == [[1, 3]]
    assert (loader.last_batch.epoch, loader.last_batch.step, loader.epoch) == (0, 0, 1)
