import argparse
import json
import pickle
import random
import tracemalloc
import zipfile
from collections import OrderedDict, defaultdict, deque
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader
from seekloader.state.format import decode, encode
from seekloader.tools.cli.main import main
from tests.golden import runs
from tests.support import streams
from tests.support.data import Rows, global_steps, interleave, loaders_of, take
from tests.support.ranks import run_apart
from tests.support.states import forged


@pytest.fixture
def inspect(capsys):
    def run(path, *options, status=0):
        assert main(["inspect", str(path), *map(str, options)]) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert not out
            assert len(err.splitlines()) == 1
            return err
        return json.loads(out) if "--json" in options else out

    return run


def trained(steps=5, **arguments):
    loader = seekloader.DataLoader(Rows(96), 4, **(arguments or {"shuffle": True, "seed": 7}))
    return loader, take(loader, steps)


def as_json(folder, value):
    (folder / "state.json").write_text(json.dumps(value))
    return folder / "state.json"


def test_the_rows_of_a_spike_after_the_global_batch_has_changed(tmp_path, inspect):
    rows, steps = Rows(30_001), []
    loaders = loaders_of(2, rows, batch_size=2, shuffle=True, seed=3)
    while len(steps) < 11_100:
        steps += global_steps(loaders, 11_100 - len(steps))
    state = loaders[0].state_dict()
    loaders = loaders_of(3, rows, batch_size=5, shuffle=True)
    for loader in loaders:
        loader.load_state_dict(state)
    steps += global_steps(loaders, 20)
    torch.save({"model": torch.ones(3), "data": loaders[0].state_dict()}, tmp_path / "last.pt")

    for step in (11_001, 0, 7_500, 11_099, 11_100, 11_119):
        assert inspect(tmp_path / "last.pt", "--step", step, "--json")["indices"] == steps[step]
    text = inspect(tmp_path / "last.pt", "--step", 11_001)
    assert " ".join(map(str, steps[11_001])) in text
    assert "from step 11100 (epoch 1, position 14396): 3 rank(s) x 5 = global batch 15" in text
    future = inspect(tmp_path, "--step", 11_120, "--json")
    assert future["indices"] == loaders[0].indices_at(11_120)
    assert [future[key] for key in ("order", "seed", "epoch", "steps")] == ["random", 3, 1, 11_120]


@pytest.mark.parametrize(
    "sampler",
    [
        lambda rows: seekloader.SequentialSampler(rows),
        lambda rows: seekloader.RandomSampler(rows, True, 50),
        lambda rows: seekloader.BlockShuffleSampler(rows, 8, 2),
        lambda rows: seekloader.MixtureSampler(rows, [1, 3]),
        lambda rows: data.DistributedSampler(rows, 1, 0, seed=5),
    ],
)
def test_each_order_that_a_state_holds_in_full(sampler, tmp_path, inspect):
    rows = data.ConcatDataset([range(40), range(40, 96)])
    loader = seekloader.DataLoader(rows, 4, sampler=sampler(rows))
    batches = take(loader) + take(loader, 3)
    loader.skip(6)
    batches += take(loader, 2)
    path = as_json(tmp_path, loader.state_dict())
    assert [inspect(path, "--step", n, "--json")["indices"] for n in range(len(batches))] == batches


def test_an_epoch_in_torchdatas_order(tmp_path, inspect):
    old = StatefulDataLoader(Rows(96), 4, shuffle=True, generator=torch.Generator().manual_seed(1))
    batches = iter(old)
    list(islice(batches, 3))
    loader = seekloader.DataLoader(Rows(96), 4, shuffle=True)
    loader.load_state_dict(old.state_dict(), epoch=0, step=3)
    take(loader, 2)
    found = inspect(as_json(tmp_path, loader.state_dict()), "--step", 3, "--json")
    assert (found["indices"], found["borrowed_epoch"]) == (next(batches).tolist(), 0)


def test_an_order_that_needs_data_points_to_the_loader(tmp_path, inspect):
    loader, _ = trained(sampler=seekloader.WeightedRandomSampler([1.0] * 96, 96))
    path = as_json(tmp_path, loader.state_dict())
    assert "loader.indices_at(2)" in inspect(path, "--step", 2, status=1)
    assert inspect(path, "--step", 2, "--json", status=1)["indices"] is None
    assert "weighted" in inspect(path)


class Custom:
    """Unpickling it would write a file."""

    def __init__(self, path, state):
        self.path, self.state = path, state

    def __reduce__(self):
        return open, (str(self.path), "w"), {"inner": self.state}


def pickled(protocol):
    return lambda value, path: path.write_bytes(pickle.dumps(value, protocol))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
        *map(pickled, range(6)),
    ],
)
def test_states_are_found_among_custom_objects_that_never_run(save, tmp_path, inspect):
    (train, batches), (other, _) = trained(), trained(2, shuffle=False)
    loop = [{1, 2}, frozenset("a"), np.arange(3), b"x" * 5000, 2**99, 1.5, {(1, 2): None}]
    loop.append(loop)
    value = {
        "odd": loop,
        "weights": OrderedDict(layer=torch.ones(2, 2)),
        "run": argparse.Namespace(loaders=({"train": OrderedDict(train.state_dict())},)),
        "again": train.state_dict(),
        "custom": Custom(tmp_path / "touched", other.state_dict()),
    }
    save(value, tmp_path / "checkpoint")
    found = inspect(tmp_path / "checkpoint", "--step", 4, "--json")
    assert found["indices"] == batches[4]
    assert [state["steps"] for state in found["states"]] == [5, 2]
    assert found["where"].endswith("(run.loaders.0.train)")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("save", [torch.save, pickled(2), pickled(5)])
def test_weights_are_not_read_into_memory(save, tmp_path, inspect):
    loader, _ = trained(sampler=data.RandomSampler(Rows(96), generator=torch.Generator()))
    state = forged(loader.state_dict(), extra={"note": "long" * 5000})
    size = 2**24
    save({"a": torch.zeros(size // 4), "b": np.zeros(size // 8), "c": state}, tmp_path / "big.pt")
    inspect(tmp_path / "big.pt")
    tracemalloc.start()
    try:
        assert inspect(tmp_path / "big.pt", "--json")["position"] == 20
        assert tracemalloc.get_traced_memory()[1] < size // 4
    finally:
        tracemalloc.stop()


class Hyperparameters(dict):
    class Nested(list):
        pass


@pytest.mark.parametrize("save", [torch.save, *map(pickled, (0, 2, 5))])
def test_states_are_found_in_subclasses_of_containers(save, tmp_path, inspect):
    state = trained()[0].state_dict()
    inner = Hyperparameters.Nested([deque([defaultdict(list, {"données": state})])])
    save(Hyperparameters(lr=torch.float16, inner=inner), tmp_path / "last.ckpt")
    found = inspect(tmp_path / "last.ckpt", "--json")
    assert found["position"] == 20 and found["where"].endswith(".données)")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_an_editor_or_a_shell_saves_it(encoding, tmp_path, inspect):
    loader, batches = trained()
    text = json.dumps({"données": loader.state_dict()}, indent=2, ensure_ascii=False)
    (tmp_path / "state.json").write_text(f"\n{text}\n", encoding, newline="\r\n")
    (tmp_path / "log.json").write_text('{"loss": 2}\n{"loss": 1}\n')
    for path in (tmp_path / "state.json", tmp_path):
        found = inspect(path, "--step", 3, "--json")
        assert (found["indices"], found["unreadable"]) == (batches[3], [])


def test_the_index_of_a_distributed_checkpoint_never_runs(tmp_path, inspect):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Custom(tmp_path / "touched", {})))
    assert "holds no seekloader state" in inspect(tmp_path, status=2)
    assert not (tmp_path / "touched").exists()


def test_a_distributed_checkpoint(tmp_path, inspect):
    loader, batches = trained()
    run_apart(lambda: dcp.save({"w": torch.ones(3), "data": loader}, checkpoint_id=tmp_path) and 0)
    assert inspect(tmp_path, "--step", 3, "--json")["indices"] == batches[3]


@pytest.mark.parametrize(("name", "version"), [("shuffle", 1), ("exclusion", 2), ("exclusion", 3)])
def test_each_format_is_read(name, version, tmp_path, inspect):
    golden = runs.read("scripts_split")[name]
    state = golden["states"][0]
    state = encode(decode(state)) if version == 3 else state
    found = inspect(as_json(tmp_path, state), "--step", 2, "--json")
    batches = [json.loads(steps[0].split(" ", 3)[3]) for steps in golden["rests"]["own on 2"]]
    assert (found["version"], found["position"], found["split"]) == (version, 8, True)
    assert found["indices"] == [row % 100 for row in interleave(batches)]


def test_a_newer_or_a_changed_state_is_named(tmp_path, inspect):
    state = trained()[0].state_dict()
    assert "Upgrade" in inspect(as_json(tmp_path, {**state, "version": 99}), status=2)
    assert "saved as 20" in inspect(as_json(tmp_path, {**state, "position": 24}), status=2)


def test_bad_files_get_one_line(tmp_path, inspect):
    state = trained()[0].state_dict()
    assert "no such file" in inspect(tmp_path / "absent", status=2)
    assert "holds no seekloader state" in inspect(tmp_path, status=2)
    torch.save({"state": state}, tmp_path / "whole.pt")
    torch.save({"weights": torch.ones(3)}, tmp_path / "custom.pt")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("a.txt", "hello")
    for content, message in [
        (b"", "empty"),
        (b"Call me Ishmael.", "not JSON"),
        (b"certainly no pickle", "cut short or damaged"),
        (json.dumps(state).encode()[:-9], "cut short"),
        (b"[" * 100_000, "cut short"),
        (pickle.dumps(state)[:-9], "cut short"),
        (b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"), "cut short"),
        ((tmp_path / "whole.pt").read_bytes()[:-40], "cut short"),
        ((tmp_path / "other.zip").read_bytes(), "not one of torch.save"),
        ((tmp_path / "custom.pt").read_bytes(), "holds no seekloader state"),
    ]:
        (tmp_path / "bad.pt").write_bytes(content)
        assert message in inspect(tmp_path / "bad.pt", status=2)


def test_random_damage_never_gives_a_traceback(tmp_path, capsys):
    state, rng = trained()[0].state_dict(), random.Random(0)
    torch.save({"state": state, "weights": torch.ones(3)}, tmp_path / "whole.pt")
    wholes = [
        (tmp_path / "whole.pt").read_bytes(),
        pickle.dumps([state]),
        json.dumps(state).encode(),
    ]
    statuses = set()
    for whole in wholes * 150:
        damaged = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        (tmp_path / "bad").write_bytes(damaged)
        statuses.add(main(["inspect", str(tmp_path / "bad"), "--step", "3"]))
        assert len(capsys.readouterr().err.splitlines()) <= 1
    assert {0, 2} <= statuses


HUGE = 2**62


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"size": 10**30}, 2),
        ({"position": 97}, 2),
        ({"epoch": -1}, 2),
        ({"params": {}}, 2),
        ({"order": "other", "params": {"a": json.loads("[" * 500 + "]" * 500)}}, 2),
        ({"borrowed": {"epoch": 0}}, 2),
        ({"order": "torch-distributed", "extra": None}, 2),
        ({"order": "sequential", "history": [[0, 0, 0, 0, 1, "pad", False, "whole"]]}, 2),
        (
            {
                "order": "sequential",
                "size": HUGE,
                "history": [[0, 0, 0, 9999999, 999, "pad", False, "stride"]],
            },
            2,
        ),
        ({"order": "torch-distributed", "size": HUGE, "extra": {"seed": 0}}, 1),
    ],
)
def test_absurd_states_are_refused(change, status, tmp_path, inspect):
    path = as_json(tmp_path, forged(trained()[0].state_dict(), **change))
    assert inspect(path, "--step", 3, status=status)


def test_text_from_a_file_is_only_text(tmp_path, inspect):
    trick = "[bold red]x[/]\x1b[2J\x9b\u202e\n\ud800"
    state = forged(trained()[0].state_dict(), order=trick, params={trick: trick})
    for text in (
        inspect(as_json(tmp_path, {trick: state})),
        inspect(as_json(tmp_path, {trick: {**state, "size": trick}}), status=2),
    ):
        assert "[bold red]x[/]\\x1b[2J" in text
        assert text.replace("\n", "").isprintable()


def test_a_stream_is_shown_without_a_size(tmp_path, inspect):
    take(loader := seekloader.DataLoader(streams.Plain(20), 4), 2)
    lines = inspect(as_json(tmp_path, loader.state_dict())).splitlines()
    assert ["order", "stream"] in [line.split() for line in lines]
