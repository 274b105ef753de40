"""Common ways to write a stream that a resume must get right, or refuse."""

import json
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import IterableDataset

from seekloader import DataLoader, StateError, describe


def read(loader, states=None):
    found = []
    for epoch in range(loader.epoch, 3):
        for batch in loader:
            found.append((epoch, batch.tolist()))
            if states is not None:
                states.append(json.dumps(loader.state_dict()))
    return found


def resume_everywhere(make):
    """The guarantees that the resumed loaders were left with."""
    states, guarantees = [], set()
    unbroken = read(DataLoader(make(), 4), states)
    for step, state in enumerate(states, 1):
        loader = DataLoader(make(), 4)
        loader.load_state_dict(json.loads(state))
        assert read(loader) == unbroken[step:], step
        guarantees.add(describe(loader).resume)
    return guarantees


class Counts(IterableDataset):
    done = 0

    def __iter__(self):
        rows = self.rows()
        while self.done < len(rows):
            self.done += 1
            yield rows[self.done - 1] + self.noise()
        self.done = 0

    def rows(self):
        return range(21)

    def noise(self):
        return 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_an_order_of_files_that_the_state_leaves_out_is_replayed():
    class Files(Counts):
        def rows(self):
            return [100 * file + row for file in random.sample(range(3), 3) for row in range(13)]

    with pytest.warns(UserWarning) as warned:
        resume_everywhere(Files)
    assert any("draws random numbers whenever it starts" in str(w.message) for w in warned)


@pytest.mark.filterwarnings("error")
def test_noise_in_each_row_still_resumes_by_state():
    class Noisy(Counts):
        def noise(self):
            return random.random() + torch.rand(()).item()

    assert resume_everywhere(Noisy) == {"stream-state"}


def test_a_chain_of_streams_that_keep_their_own_place():
    resume_everywhere(lambda: Counts() + Counts())


def test_its_own_iterator_that_looks_for_the_loaded_state_in_iter():
    class Pending(IterableDataset):
        start = 0

        def __iter__(self):
            self.done, self.start = self.start, 0
            return self

        def __next__(self):
            if self.done == 13:
                raise StopIteration
            self.done += 1
            return self.done

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.start = state["done"]

    assert resume_everywhere(Pending) == {"stream-state"}


@pytest.mark.parametrize("stop", [16, 21])
def test_a_loaded_state_that_cannot_be_undone_is_not_applied_to_the_next_epoch(stop):
    class Sticky(IterableDataset):
        start = 0

        def __iter__(self):
            for self.row in range(self.start, 21):  # noqa: B020
                yield self.row

        def state_dict(self):
            return {"next": self.row + 1}

        def load_state_dict(self, state):
            self.start = state["next"]

    first, resumed = DataLoader(Sticky(), 4), DataLoader(Sticky(), 4)
    batches = iter(first)
    next(batches), next(batches)
    resumed.load_state_dict(first.state_dict())
    rest = list(islice(resumed, 2 if stop == 16 else None))
    assert torch.cat(rest).tolist() == list(range(8, stop))
    with pytest.raises(StateError, match="begins epoch 1 where its loaded state says"):
        list(resumed)


def test_a_collate_fn_may_write_each_batch_into_the_same_memory():
    memory = torch.zeros(3, dtype=torch.int64)
    loader = DataLoader(Counts(), 3, collate_fn=lambda rows: memory.copy_(torch.tensor(rows)))
    assert [row for batch in loader for row in batch.tolist()] == list(range(21))
