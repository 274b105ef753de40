import random

import numpy as np
import pytest
import torch

from seekloader.seeding import rng
from seekloader.seeding.rng import Borrowed, PrivateStreams, Seeder


def draws():
    # An odd number of normal draws, so that the cached Gaussians come and go.
    normal = [random.gauss(0, 1), np.random.standard_normal(), torch.randn(()).item()]
    return [*normal, random.random(), np.random.random(), torch.rand(()).item()]


def start():
    random.seed(1)
    np.random.seed(2)
    torch.default_generator.manual_seed(3)


@pytest.fixture(params=["fast copies", "getters and setters"])
def either_way(request, monkeypatch):
    before = np.random.get_bit_generator()
    if request.param != "fast copies":
        np.random.set_bit_generator(np.random.PCG64())
        monkeypatch.setattr(rng, "_PYTHON_WORDS", None)
    yield
    np.random.set_bit_generator(before)


@pytest.mark.parametrize("scope", [Borrowed, lambda: PrivateStreams(Seeder(0, 0, "x"))])
def test_the_loop_gets_its_streams_back(scope, either_way):
    start()
    expected = [draws() for _ in range(300)]  # past the end of a block of 624 words
    start()
    found = []
    for step in range(300):
        with scope():
            Seeder(5, 0, "batch").seed(step)
            for _ in range(step % 3):
                draws()
        found.append(draws())
    assert found == expected


def test_a_call_that_borrows_gives_them_back_whether_or_not_it_raises(either_way):
    start()
    expected = [draws() for _ in range(4)]
    start()
    found = [draws()]
    assert rng.borrowing(draws) == expected[1]
    found.append(draws())
    with pytest.raises(ZeroDivisionError):
        rng.borrowing(lambda: (draws(), 1 / 0))
    assert [*found, draws(), draws()] == expected


def test_every_draw_shows_and_looking_is_none(either_way):
    start()
    seen = []
    for draw in [random.random, np.random.standard_normal, lambda: torch.rand(())] * 3:
        seen.append(rng.where_generators_stand())
        assert rng.where_generators_stand() == seen[-1]
        draw()
    assert len(set(seen)) == len(seen)


def test_borrowed_streams_start_where_the_loop_stands():
    start()
    for _ in range(3):
        with Borrowed():
            inside = draws()
        assert inside == draws()


def test_a_bit_generator_swapped_by_the_borrower_is_swapped_back():
    start()
    expected = draws()
    start()
    with Borrowed():
        np.random.set_bit_generator(np.random.PCG64(1))
    assert draws() == expected


def test_private_streams_go_on_where_they_were():
    seeder = Seeder(7, 1, "sampler")
    seeder.seed(0)
    expected = [draws() for _ in range(5)]
    streams, found = PrivateStreams(seeder), []
    for _ in range(5):
        with streams:
            found.append(draws())
        draws()
    assert found == expected


def test_the_words_lie_where_the_fast_copies_look():
    assert rng._numpy_memory(np.random.MT19937(0)) is not None
    assert rng._PYTHON_WORDS is not None and rng._WAITING_NORMAL is not None


def test_seeded_draws_are_pinned():
    Seeder(0, 0, "batch").seed(3)
    found = [random.getrandbits(16), np.random.randint(2**16), torch.randint(2**16, ()).item()]
    assert found == [57061, 37177, 26390]
