"""A state in which any one value was changed is refused, and the upgrade takes any input."""

import copy
import json
import random
import re

import pytest

from seekloader import DataLoader, ShardedStream, StateError
from seekloader.state.format import KEYS, VERSION, decode, encode, is_state
from tests.golden import cases, runs, scripts
from tests.samplers.natives import NATIVES, loader_around
from tests.support.data import take, through_json
from tests.support.shards import stream_of


def excluding(loader):
    take(loader, 3)
    loader.exclude([3, 4, 17])


def committing_rows(loader):
    take(loader, 4)
    loader.commit(2, [0])


def reweighting(loader):
    take(loader, 3)
    loader.sampler.set_weights([1, 2, 3])


def reading(loader):
    take(loader, 3)


def mixed_shards():
    return ShardedStream.mix([stream_of([9, 5], lanes=2), stream_of([6, 7], first=2)], [3, 1])


KINDS = {
    "exclusion": (lambda: DataLoader(range(40), 4, True), excluding),
    "open rows": (lambda: DataLoader(range(40), 4, True, auto_commit=False), committing_rows),
    "mixture": (lambda: loader_around(NATIVES["mixture"](40), 40), reweighting),
    "token budget": (lambda: loader_around(NATIVES["token-budget"](40), 40), reading),
    "fingerprint": (lambda: DataLoader(scripts.Named(40), 4, True), reading),
    "custom sampler": (lambda: DataLoader(range(40), 4, sampler=cases.Stateful(40)), reading),
    "stateful dataset": (lambda: DataLoader(cases.CountsReads(40), 4), reading),
    "stream": (lambda: DataLoader(cases.MarkedContinues(40), 4), reading),
    "shards": (lambda: DataLoader(stream_of([9, 5, 8, 7], lanes=2), 4), reading),
    "mixed shards": (lambda: DataLoader(mixed_shards(), 4), reading),
}
VALUE = re.compile(r'-?\d+(?:\.\d+)?|true|false|null|(?<=")\w+(?=")')
OTHERS = {"true": ["false"], "false": ["true"], "null": ["0", "[]"]}


def with_one_value_changed(state):
    for key, value in state.items():
        if isinstance(value, int):
            yield from (state | {key: other} for other in (value - 1, value + 1, 2 * value + 4))
            continue
        yield state | {key: value + " "}
        for found in VALUE.finditer(value):
            text = found.group()
            near = [str(int(text) + by) for by in (-1, 1, 4)] if text.isdigit() else [f"{text}1"]
            for other in OTHERS.get(text, near):
                yield state | {key: value[: found.start()] + other + value[found.end() :]}


@pytest.mark.parametrize("kind", KINDS)
def test_any_one_changed_value_is_refused(kind):
    build, begin = KINDS[kind]
    begin(loader := build())
    state, resumed = through_json(loader.state_dict()), build()
    assert (tuple(state), state["version"]) == (KEYS, VERSION)
    before, changed = resumed.state_dict(), list(with_one_value_changed(state))
    assert len(changed) > 60
    for each in changed:
        with pytest.raises(StateError):
            resumed.load_state_dict(each)
    assert resumed.state_dict() == before
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state


def released_states():
    def inside(value):
        if is_state(value):
            yield value
        elif isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from inside(each)

    for name in (*cases.ONE_PROCESS, *scripts.SCRIPTS, "two_ranks", "hugging_face", "version_1"):
        yield from inside(runs.read(name))


def test_the_upgrade_leaves_its_input_alone_and_no_trace_of_the_old_formats():
    versions = set()
    for state in released_states():
        before = copy.deepcopy(state)
        upgraded = encode(decode(state))
        assert state == before
        assert encode(decode(upgraded)) == upgraded
        assert '"version"' not in upgraded["extra"]
        assert all(upgraded[key] == state[key] for key in ("seed", "epoch", "position", "step"))
        versions.add(state["version"])
    assert versions == {1, 2}


def test_released_states_say_whether_they_were_split():
    def splits(name):
        return {
            script: {decode(state).split for state in golden["states"]}
            for script, golden in runs.read(name).items()
        }

    # The state of a stream that is dealt in step is that of one process.
    assert [name for name, found in splits("scripts_split").items() if found != {True}] == [
        "stream"
    ]
    assert all(found == {False} for found in splits("scripts_unsplit").values())
    assert all(found == {True} for found in splits("scripts_sharded").values())
    by_node = splits("scripts_hugging_face")
    assert [name for name in by_node if by_node[name] != {True}] == ["dealt", "split by the script"]


def test_a_damaged_released_state_gives_no_other_error():
    """These have no checksum, so some load. None may raise anything but a StateError."""
    chance, garbage = random.Random(0), [None, -1, 1.5, "x", [], {}, [[1]], {"a": 1}, 2**70]

    def damaged(value):
        if not isinstance(value, dict | list) or not value or chance.random() < 0.2:
            return chance.choice(garbage)
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = damaged(value[key])
        return value

    refused = 0
    for state in list(released_states()) * 5:
        key = chance.choice(["params", "history", "history", "extra", "extra", "ranks", "ranks"])
        try:
            decode(state | {key: json.dumps(damaged(json.loads(state[key])))})
        except StateError:
            refused += 1
    assert refused > 500
