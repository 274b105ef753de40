"""Generators are found wherever an object keeps them."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from seekloader.objects.generators import find_generators, get_state, renamed, same_state, set_state
from seekloader.objects.plain import from_plain, to_plain

IN_MODULE = random.Random(0)


def helper():
    return IN_MODULE.random()


def test_beside_millions_of_rows_and_without_running_any_code():
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError(name)

    class Slotted:
        __slots__ = ("draw", "unset")

    slotted, by_class = Slotted(), {label: random.Random(label) for label in range(100)}
    slotted.draw = np.random.default_rng().random
    rows = [{"text": [Lazy()]}] * 3_000_000
    owner = SimpleNamespace(rows=rows, by_class=by_class, slotted=slotted, shared=random.random)
    found = find_generators(owner)
    assert list(found.values()) == [*by_class.values(), slotted.draw.__self__, IN_MODULE]
    assert found[".by_class[7]"] is by_class[7]


def test_in_classes_closures_partials_and_modules():
    enclosed, bound = random.Random(), torch.Generator()

    class Owner:
        of_class = np.random.RandomState()

        def __init__(self):
            self.draw = partial(torch.rand, generator=bound)

        def __iter__(self):
            yield enclosed.random() + helper() + np.random.rand()

    assert set(find_generators(Owner()).values()) == {enclosed, bound, Owner.of_class, IN_MODULE}
    assert not find_generators([partial(int, bound)], skip=lambda part: isinstance(part, partial))


def test_a_way_that_led_through_code_still_names_a_modules_generator():
    found = find_generators(helper)
    assert found[renamed(".class.__iter__.helper.IN_MODULE", found)] is IN_MODULE
    assert renamed(".class.__iter__.OTHER", found) not in found


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(), lambda each: each.gauss()),
        (np.random.RandomState(), lambda each: each.randn()),
        (np.random.default_rng(), lambda each: each.random()),
        (np.random.Philox(), lambda each: each.random_raw()),
        (torch.Generator(), lambda each: torch.rand((), generator=each).item()),
    ],
)
def test_a_state_brings_a_generator_back(generator, draw):
    draw(generator)
    state = from_plain(to_plain(get_state(generator)))
    assert same_state(state, get_state(generator))
    first = draw(generator)
    assert not same_state(state, get_state(generator))
    set_state(generator, state)
    assert draw(generator) == first
