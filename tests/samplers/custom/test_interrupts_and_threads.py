"""With a custom sampler, a state is that of some step, whenever and wherever it is taken."""

import copy
import json
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from torch.utils import data

import seekloader
from seekloader import DataLoader
from tests.samplers.custom.test_order_and_resume import SAMPLERS, SIZE, GlobalDraws, Sized, Uneven
from tests.support.data import Rows, flat, take

WATCHED = (str(Path(seekloader.__file__).parent / "samplers"), str(Path(__file__).parent))


class Turning(Sized):
    """Keeps its own place. Each epoch starts one row further on."""

    laps = given = 0

    def __iter__(self):
        while self.given < SIZE:
            self.given += 1
            yield (self.given + self.laps) % SIZE
        self.laps, self.given = self.laps + 1, 0

    def state_dict(self):
        return {"laps": self.laps, "given": self.given}

    def load_state_dict(self, state):
        vars(self).update(state)


class OwnsGenerator(Sized):
    def __init__(self):
        self.numbers = np.random.default_rng(0)

    def __iter__(self):
        yield from self.numbers.permutation(SIZE).tolist()


KINDS = {
    "random": lambda: {"sampler": SAMPLERS["random"](), "batch_size": 8},
    "stateful": lambda: {"sampler": Turning(), "batch_size": 8},
    "generator": lambda: {"sampler": OwnsGenerator(), "batch_size": 8},
    "batches": lambda: {"batch_sampler": Uneven(GlobalDraws())},
    "stateful inside": lambda: {"batch_sampler": Uneven(Turning())},
}
EPOCHS = 3


def make(name):
    return DataLoader(Rows(SIZE), **KINDS[name](), seed=0, checks=False)


def rest_of(loader):
    return flat(flat(take(loader) for _ in range(loader.epoch, EPOCHS)))


def rest_after(name, state):
    loader = make(name)
    loader.load_state_dict(state)
    return rest_of(loader)


@contextmanager
def at_each(event, act):
    """Call `act` as a signal handler would be: between any two steps of the samplers' code."""

    def trace(frame, kind, _):
        if not frame.f_code.co_filename.startswith(WATCHED) or frame.f_code.co_name == "at_each":
            return None
        frame.f_trace_opcodes = event == "opcode"
        if kind == event:
            act()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("name", KINDS)
def test_a_state_from_a_signal_handler(name):
    whole, loader, seen, states = rest_of(make(name)), make(name), [], set()
    event = "opcode" if name == "stateful" else "line"
    batches = iter(loader)
    seen += take(batches, len(loader) - 2)
    with at_each(event, lambda: states.add(json.dumps(loader.state_dict()))):
        seen += take(batches) + take(loader, 2)
    assert flat(seen) == whole[: len(flat(seen))]
    assert len(states) >= 4
    for state in map(json.loads, states):
        assert rest_after(name, state) == whole[state["epoch"] * SIZE + state["position"] :]


@pytest.mark.parametrize("name", ["stateful", "generator"])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_keyboard_interrupt_at_any_line(name, steps):
    whole = rest_of(make(name))
    for point in range(steps, 10**6, 13):
        loader, lines = make(name), iter(range(10**6))
        batches = iter(loader)
        take(batches, steps)
        batches = iter(loader) if steps == 3 else batches

        def interrupt(point=point, lines=lines):
            if next(lines) == point:
                raise KeyboardInterrupt

        try:
            with at_each("line", interrupt):
                next(batches)
            break
        except KeyboardInterrupt:
            state = loader.state_dict()
        done = state["epoch"] * SIZE + state["position"]
        assert rest_after(name, state) == whole[done:]
    assert point > 10


@pytest.mark.parametrize("name", ["stateful", "batches"])
def test_a_state_from_another_thread(name):
    loader, states, done = make(name), set(), threading.Event()

    def save():
        while not done.is_set():
            states.add(json.dumps(loader.state_dict()))

    thread, interval = threading.Thread(target=save), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        whole = flat(flat(take(loader) for _ in range(8)))
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    unbroken = make(name)
    assert whole == flat(flat(take(unbroken) for _ in range(8)))
    for state in map(json.loads, states):
        resumed = make(name)
        resumed.load_state_dict(state)
        start = state["epoch"] * SIZE + state["position"]
        assert start == len(whole) or flat(take(resumed)) == whole[start:][: SIZE - start % SIZE]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_an_adopted_sampler_has_its_own_epoch(duplicate):
    sampler = data.DistributedSampler(range(SIZE), 1, 0)
    loader, copied = DataLoader(Rows(SIZE), sampler=sampler), duplicate(sampler)
    copied.set_epoch(5)
    assert (copied.epoch, sampler.epoch, loader.epoch) == (5, 0, 0)
    sampler.set_epoch(2)
    assert (copied.epoch, sampler.epoch, loader.epoch) == (5, 2, 2)
