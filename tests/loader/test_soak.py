from benchmarks.soak import ROWS, soak


def test_a_short_soak():
    """The soak itself checks the order, the batches and every resource."""
    found = soak(kills=15, seed=0)
    assert found["workers killed"] + found["jobs killed"] == 15
    assert found["jobs killed"] >= 3
    assert found["samples in the unbroken order"] > ROWS
    assert found["of them from shards"] > 0
    assert found["rows committed in any order"] > 0
