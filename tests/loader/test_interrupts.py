"""Whenever a state is taken, and wherever `next` is interrupted, no batch is lost or repeated."""

import os
import random
import sys
import threading
from itertools import count

import pytest
import torch

import seekloader
from seekloader import DataLoader
from tests.support import streams
from tests.support.data import Countdown, Resuming, Rows, take, through_json
from tests.tables.test_stateful_dataset import Drawing

SOURCE = os.path.dirname(seekloader.__file__)
LOADERS = {
    "shuffled": lambda: DataLoader(Rows(12), 4, shuffle=True, seed=0),
    "custom sampler": lambda: DataLoader(Rows(12), 4, sampler=Countdown(12)),
    "stateful sampler": lambda: DataLoader(Rows(20), 7, sampler=Resuming()),
    "stateful dataset": lambda: DataLoader(Drawing(12), 4),
    "stream": lambda: DataLoader(streams.Plain(12), 4),
    "stateful stream": lambda: DataLoader(streams.Continues(12), 4),
    "workers": lambda: DataLoader(Rows(12), 4, num_workers=2),
    "stream with workers": lambda: DataLoader(streams.Continues(12), 4, num_workers=1),
}


def traced_next(batches, act, opcodes):
    """`next(batches)`, with `act()` called as a signal handler would be, all through our code."""
    pid = os.getpid()

    def trace(frame, event, argument):
        if os.getpid() != pid or not frame.f_code.co_filename.startswith(SOURCE):
            return None
        frame.f_trace_opcodes = opcodes
        act(frame)
        return trace

    sys.settrace(trace)
    try:
        return next(batches)
    finally:
        sys.settrace(None)


def rest_from(make, state):
    loader = make()
    loader.load_state_dict(through_json(state))
    return take(loader) if loader.epoch == 0 else []


@pytest.mark.parametrize("name", LOADERS)
def test_a_handler_that_saves_never_counts_the_batch_that_is_on_its_way(name):
    make = LOADERS[name]
    unbroken, loader = take(make()), make()
    batches = iter(loader)
    for step in range(len(unbroken)):
        states = {}

        def save(frame):
            state = loader.state_dict()
            states[str(state)] = state  # noqa: B023

        batch = traced_next(batches, save, opcodes=name == "shuffled")
        assert batch.tolist() == unbroken[step]
        assert states
        assert all(rest_from(make, state) == unbroken[step:] for state in states.values())
    assert loader.epoch == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("step", [1, 2], ids=["in mid-epoch", "on the last batch"])
@pytest.mark.parametrize("name", LOADERS)
def test_ctrl_c_at_any_line_loses_nothing(name, step):
    make = LOADERS[name]
    unbroken = take(make())
    for point in count(step, 41 if "workers" in name else 1):  # Workers are slow to start.
        loader, events = make(), count()
        batches = iter(loader)
        seen, before = take(batches, step), (random.getstate(), torch.initial_seed())

        def interrupt(frame):
            if next(events) == point:  # noqa: B023
                raise KeyboardInterrupt

        try:
            seen.append(traced_next(batches, interrupt, opcodes=False).tolist())
        except KeyboardInterrupt:
            assert (random.getstate(), torch.initial_seed()) == before, point
            assert seen + rest_from(make, loader.state_dict()) == unbroken, point
        assert seen + take(batches) == unbroken, point
        if next(events) <= point:
            break
    assert point > 20


@pytest.mark.parametrize("name", [name for name in LOADERS if "workers" not in name])
def test_each_state_that_another_thread_takes_is_that_of_some_step(name):
    make, states, done = LOADERS[name], {}, threading.Event()
    loader, epochs = make(), 40

    def save():
        while not done.is_set():
            state = loader.state_dict()
            states[str(state)] = state

    interval, thread = sys.getswitchinterval(), threading.Thread(target=save)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        unbroken = [batch for _ in range(epochs) for batch in take(loader)]
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    plain = make()
    assert unbroken == [batch for _ in range(epochs) for batch in take(plain)]
    for state in states.values():
        resumed = make()
        resumed.load_state_dict(state)
        rest = take(resumed)
        assert state["epoch"] == epochs or rest == unbroken[state["step"] :][: len(rest)] != []


def test_set_epoch_in_mid_pass_gives_one_state_whether_or_not_the_iterator_lives():
    for named, more in [(0, 0), (1, 0), (3, 1)]:
        loader = DataLoader(torch.arange(24), 4)
        batches = iter(loader)
        take(batches, 2)
        loader.set_epoch(named)
        take(batches, more)
        before = loader.state_dict()
        del batches
        assert loader.state_dict() == before
