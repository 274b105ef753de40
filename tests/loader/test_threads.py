"""A thread that takes batches for the loop."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from seekloader import DataLoader
from tests.support.data import Noisy, Rows, flat, take


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("ahead", [4, None], ids=["in mid-pass", "to the end"])
def test_a_state_is_not_saved_behind_a_thread_that_reads_ahead(elsewhere, ahead):
    loader = DataLoader(Rows(100), 10)
    elsewhere(take, batches := iter(loader), ahead)
    with pytest.raises(RuntimeError, match=r"auto_commit=False.*commit\(\)"):
        loader.state_dict()
    with pytest.raises(RuntimeError, match="auto_commit=False"):
        loader.sampler.state_dict()
    assert elsewhere(loader.state_dict)["step"] == (ahead or 10)
    del batches


def test_the_ways_out(elsewhere):
    loader, resumed = DataLoader(Rows(100), 10, auto_commit=False), DataLoader(Rows(100), 10)
    elsewhere(take, iter(loader), 5)
    loader.commit()
    resumed.load_state_dict(loader.state_dict())
    assert flat(take(resumed)) == list(range(10, 100))
    elsewhere(take, unchecked := DataLoader(Rows(100), 10, checks=False), 5)
    assert unchecked.state_dict()["position"] == 50


def test_a_thread_may_save_for_a_loop_in_the_main_one(elsewhere):
    take(loader := DataLoader(Rows(100), 10), 3)
    assert elsewhere(loader.state_dict)["position"] == 30


def test_a_thread_that_would_take_the_generators_from_under_the_loop_is_refused(elsewhere):
    def run(loop_draws, build=lambda *call: call[0](*call[1:]), **arguments):
        batches = iter(build(lambda: DataLoader(Noisy(12), 2, **arguments)))
        return [(elsewhere(next, batches), torch.rand(loop_draws)) for _ in range(6)]

    with pytest.raises(RuntimeError, match="num_workers=1 or rng=None"):
        run(1)
    assert len(run(0) + run(1, rng=None) + run(1, num_workers=1) + run(1, elsewhere)) == 24
