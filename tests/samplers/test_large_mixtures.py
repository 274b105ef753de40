"""Mixtures with many sources, or many changes of weight."""

import json

import numpy as np
import pytest

from seekloader import DataLoader, MixtureSampler, StateError
from seekloader.orders.mixture import MAX_CHANGES
from tests.samplers.natives import sources_of
from tests.support.data import take, through_json
from tests.support.states import fields, forged


def build(sources, batch_size=8):
    dataset = sources_of(*[50] * sources)
    weights = np.random.default_rng(0).uniform(0.1, 1, sources)
    return DataLoader(dataset, batch_size, sampler=MixtureSampler(dataset, weights, 10**6))


def changed(sources, changes):
    loader, random = build(sources), np.random.default_rng(1)
    batches = iter(loader)
    for _ in range(changes):
        take(batches, 2)
        loader.sampler.set_weights(random.uniform(0.1, 1, sources))
    return loader, batches


def test_a_thousand_changes_leave_each_source_within_three_samples():
    loader, random = build(4), np.random.default_rng(2)
    due, given = np.zeros(4), np.zeros(4)
    for batch, _ in zip(loader, range(1000), strict=False):
        shares = np.array(loader.sampler.weights)
        for row in batch.tolist():
            due += shares
            given[row // 50] += 1
            assert abs(due - given).max() < 3
        loader.sampler.set_weights(random.uniform(0, 1, 4))


def test_the_state_of_a_thousand_sources_is_small():
    assert len(json.dumps(changed(1000, 3)[0].state_dict())) < 60_000


@pytest.mark.parametrize(
    ("sources", "changes", "is_short"),
    [(64, 2, False), (65, 0, False), (65, 2, True), (65, MAX_CHANGES + 2, True)],
)
def test_a_state_resumes_exactly_whether_or_not_it_is_shortened(sources, changes, is_short):
    loader, batches = changed(sources, changes)
    state, resumed = through_json(loader.state_dict()), build(sources)
    assert isinstance(fields(state)["extra"]["built"], str) == is_short
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert take(resumed, 3) == take(batches, 3)
    assert resumed.indices_at(2 * changes // 3) == loader.indices_at(2 * changes // 3)
    for each in (loader, resumed):
        each.sampler.set_weights(np.arange(sources))
    assert resumed.state_dict() == loader.state_dict()


@pytest.mark.parametrize("text", ["", "abc", "\u00e9", " " * 10, "0" * 650, None, 5])
def test_damaged_text_is_refused(text):
    state = changed(65, 1)[0].state_dict()
    extra = fields(state)["extra"] | {"built": text}
    with pytest.raises(StateError, match="damaged"):
        build(65).load_state_dict(forged(state, extra=extra))
