"""Hugging Face pipelines as people write them, through ShardedStream or split by the loader."""

import copy
import json
import pickle
import random
from collections import Counter
from functools import partial
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from datasets import concatenate_datasets, interleave_datasets
from datasets.io.json import JsonDatasetReader
from datasets.io.parquet import ParquetDatasetReader
from torch.utils import data

from seekloader import DataLoader, Driver, ShardedStream, StateError, Topology, describe
from tests.integrations.test_dataset_shards import apart
from tests.support.data import through_json
from tests.support.ranks import run_ranks
from tests.support.shards import Logged, flat, loader_of, real_rows, simulate

ONCE = "all_exhausted_without_replacement"
STOPS = ["first_exhausted", "all_exhausted", ONCE][: 3 if datasets.__version__ >= "4.2" else 2]


@pytest.fixture(autouse=True)
def no_sleep(monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)


def generate(parts):
    for first, size in parts:
        yield from ({"id": first + row} for row in range(size))


def source(number, sizes, kind="generator", folder=None):
    """Row `n` of its shard `s` has the id 10,000 `number` + 1,000 `s` + `n`."""
    parts = [(10_000 * number + 1000 * shard, size) for shard, size in enumerate(sizes)]
    if kind == "generator":
        return datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": parts})
    if kind == "table":
        return datasets.Dataset.from_list([*generate(parts)]).to_iterable_dataset(len(sizes))
    paths = [folder / f"{first}-{size}.{kind}" for first, size in parts]
    for path, part in zip(paths, parts, strict=True):
        if not path.exists() and kind == "parquet":
            pq.write_table(pa.Table.from_pylist([*generate([part])]), path, row_group_size=8)
        elif not path.exists():
            path.write_text("".join(json.dumps(row) + "\n" for row in generate([part])))
    reader = {"parquet": ParquetDatasetReader, "json": JsonDatasetReader}[kind]
    return reader(list(map(str, paths)), streaming=True, cache_dir=str(folder)).read()


def ids(rows):
    return [int(row["id"]) for row in rows]


def ids_in(*sources):
    return sorted(n for rows in sources for n in ids(rows))


def by_source(found):
    return Counter(n // 10_000 for n in found)


def way(loader):
    return "lanes" if describe(loader).resume == "shards" else "rows"


def in_pieces(make, layouts, **options):
    """An epoch's ids, from a job that goes through these (ranks, batch size, steps, workers)."""
    found, state = [], None
    for ranks, size, steps, workers in layouts:
        job = simulate(
            make, ranks, size, steps, state, collate_fn=ids, num_workers=workers, **options
        )
        found, state = found + flat(job.steps), through_json(job.states)
        if all(each["epoch"] for each in state):
            break
    return found


def random_layouts(rng):
    workers = rng.choice([0, 0, 0, 0, 2])
    return [
        (rng.randint(1, 4), rng.randint(1, 4), n, workers) for n in (rng.randint(1, 5), 3, None)
    ]


def is_kept(row):
    return row["id"] % 3 != 0


def marked(row):
    return {"mark": row["id"] % 7}


def twice(batch):
    return {name: [value for value in column for _ in (0, 1)] for name, column in batch.items()}


ONE_FOR_ONE = [
    lambda rows: rows.map(dict),
    lambda rows: rows.map(marked).remove_columns("mark"),
    lambda rows: rows.map(dict, batched=True, batch_size=5),
    lambda rows: rows.rename_column("id", "n").rename_column("n", "id"),
    lambda rows: rows.select_columns("id"),
    lambda rows: rows.cast(datasets.Features({"id": datasets.Value("int64")})),
    lambda rows: rows.with_format("numpy"),
    lambda rows: rows.shuffle(seed=3, buffer_size=20),
    lambda rows: rows.shuffle(buffer_size=20),
]
ANY = [*ONE_FOR_ONE, lambda rows: rows.filter(is_kept), lambda rows: rows.map(twice, batched=True)]


def staged(rows, rng, stages):
    for stage in rng.choices(stages, k=rng.randint(0, 3)):
        rows = stage(rows)
    return rows


def random_source(number, rng, folder, stages):
    sizes = [rng.choice([2, 5, 9, 30]) for _ in range(rng.randint(2, 5))]
    rows = source(number, sizes, rng.choice(["generator", "table", "parquet", "json"]), folder)
    return staged(rows, rng, stages).with_format(None)


@pytest.mark.parametrize("seed", range(12))
@apart
def test_a_random_pipeline_gives_the_rows_of_plain_iteration_over_any_resumes(tmp_path, seed):
    def build():
        rng = random.Random(seed)
        parts = [random_source(n, rng, tmp_path, ANY) for n in range(rng.randint(1, 3))]
        if len(parts) == 3 and ONCE in STOPS:
            parts[:2] = [concatenate_datasets(parts[:2])]
            return staged(interleave_datasets(parts, [0.3, 0.7], 1, None, None, ONCE), rng, ANY)
        return staged(concatenate_datasets(parts) if parts[1:] else parts[0], rng, ANY)

    def shuffled():
        return build().shuffle(seed=seed, buffer_size=20)

    expected, rng = ids_in(build()), random.Random(seed)
    assert way(loader_of(shuffled())) == "lanes"
    for make in (shuffled, lambda: ShardedStream(build())):
        assert sorted(in_pieces(make, random_layouts(rng))) == expected
    assert ids_in(pickle.loads(pickle.dumps(ShardedStream(build())))) == expected


@pytest.mark.parametrize("seed", range(18))
@apart
def test_a_random_interleaving_keeps_its_shares_and_ends_as_it_says(tmp_path, seed):
    stop, count = STOPS[seed % len(STOPS)], 2 + seed % 2
    shares = None if seed % 5 < 2 else [[0.75, 0.25], [0.2, 0.5, 0.3]][count - 2]

    def sources(rng):
        return [random_source(number, rng, tmp_path, ONE_FOR_ONE) for number in range(count)]

    def build():
        rng = random.Random(seed)
        mixed = interleave_datasets(sources(rng), shares, seed=5, stopping_strategy=stop)
        return staged(mixed, rng, ONE_FOR_ONE)

    every, rng = ids_in(*sources(random.Random(seed))), random.Random(seed)
    make = (lambda: build().shuffle(seed=1)) if seed % 4 < 2 else lambda: ShardedStream(build())
    tail = rng.choice([None, None, "exact"])
    for found in (in_pieces(make, random_layouts(rng), tail=tail), ids(ShardedStream(build()))):
        taken, sizes = by_source(found), by_source(every)
        if stop == "first_exhausted":
            assert len(set(found)) == len(found) and set(found) <= set(every)
            assert any(taken[number] == size for number, size in sizes.items())
        else:
            assert sorted(set(found) if stop == "all_exhausted" else found) == every
            assert any(taken[number] == size for number, size in sizes.items())
        for number, share in enumerate(shares or [1 / count] * count) if stop != ONCE else ():
            assert abs(taken[number] - share * len(found)) <= 2


def usual(function=dict, stop="first_exhausted", batched=False):
    parts = [source(0, [150, 50]), source(1, [20, 90, 10, 80])]
    mixed = interleave_datasets(parts, stopping_strategy=stop)
    return mixed.shuffle(seed=0, buffer_size=64).map(function, batched=batched, batch_size=10)


USUAL = ids(
    generate([(0, 150), (1000, 50), (10_000, 20), (11_000, 90), (12_000, 10), (13_000, 80)])
)


@apart
def test_the_global_batches_do_not_depend_on_the_ranks_until_a_lane_ends():
    def make():
        parts = [source(number, [40] * 12) for number in range(2)]
        return interleave_datasets(parts, [0.75, 0.25], seed=0).shuffle(seed=1)

    whole = simulate(make, 2, 6, 8, collate_fn=ids)
    first = simulate(make, 2, 6, 2, collate_fn=ids)
    for ranks in (1, 3, 4):
        rest = simulate(make, ranks, 12 // ranks, 6, first.states, collate_fn=ids)
        assert first.steps + rest.steps == whole.steps


@apart
def test_a_resume_maps_no_past_row_but_in_a_batched_map_over_the_open_shards(tmp_path):
    log = Logged(int, tmp_path / "log")

    def make(batched):
        def function(rows):
            for n in rows["id"] if batched else [rows["id"]]:
                log(n)
            return rows

        parts = [source(number, [20] * 60) for number in (0, 7)]
        return interleave_datasets(parts).shuffle(seed=0).map(function, batched=batched)

    for batched in (False, True):
        for build in (partial(make, batched), lambda: ShardedStream(make(batched))):  # noqa: B023
            first = simulate(build, 2, 25, 30, collate_fn=ids)
            log.calls()
            simulate(build, 1, 10, 1, first.states, collate_fn=ids)
            again = set(log.calls()) & set(flat(first.steps))
            assert len(again) <= (24 * 20 if batched else 0)


def _jobs(rank, states):
    ranks, found = dist.get_world_size(), {}
    cases = {stop: partial(usual, stop=stop) for stop in STOPS}
    cases |= {"batched": partial(usual, batched=True), "given": lambda: ShardedStream(usual())}
    cases |= {"uneven": lambda: source(0, [150, 50]).shuffle(), "dealt": lambda: usual().take(1000)}
    cases["unseeded"] = lambda: concatenate_datasets(
        [source(0, [9, 30]), source(1, [7] * 5)]
    ).shuffle()
    for name, make in cases.items():
        loader = DataLoader(make(), ranks + 2, collate_fn=ids, shard=True, tail="pad")
        if states:
            loader.load_state_dict(states[name])
        rows, padding, steps = [], 0, 0
        for batch in islice(loader, None if states else 4):
            rows += batch[: len(batch) - loader.last_batch.padding]
            padding, steps = padding + loader.last_batch.padding, steps + 1
        found[name] = rows, padding, steps, loader.gather_state()
    return found


@pytest.mark.parametrize("ranks", [(1, 4), (3, 1), (2, 3)])
def test_real_ranks_give_each_row_once_and_resume_on_others(ranks):
    before = run_ranks(ranks[0], _jobs, None)
    after = run_ranks(ranks[1], _jobs, {name: job[-1] for name, job in before[0].items()})
    for name in before[0]:
        rows = sorted(n for jobs in (*before, *after) for n in jobs[name][0])
        assert sum(jobs[name][1] for jobs in after) < ranks[1], name
        assert len({jobs[name][2] for jobs in after}) == 1, name
        if name in ("dealt", "unseeded", "uneven"):
            assert len(set(rows)) == len(rows) >= {"uneven": 200, "unseeded": 74}.get(name, 100)
        else:
            assert rows == USUAL, name


def _first_rows(rank):
    parts = [source(number, [100] * 12) for number in (0, 7)]
    rows = interleave_datasets(parts, [0.7, 0.3], seed=0).shuffle(seed=0, buffer_size=100)
    return flat(islice(DataLoader(rows, 10, collate_fn=ids, shard=True), 40))


def test_each_rank_has_its_own_shards_of_every_source():
    first, second = ({n // 1000 for n in rows} for rows in run_ranks(2, _first_rows))
    assert len(first) == len(second) == 12 and not first & second


@apart
def test_dealt_rows_resume_on_other_ranks_and_another_global_batch():
    def make():
        return source(0, [30, 9, 20]).shuffle(seed=0, buffer_size=8).skip(3).map(marked)

    assert way(loader_of(make())) == "rows"
    for workers in (0, 2):
        expected = ids_in(data.DataLoader(make(), None, num_workers=workers))
        layouts = [(1, 4, 3, workers), (4, 2, 2, workers), (3, 3, None, workers)]
        assert sorted(in_pieces(make, layouts)) == expected


def with_own_place(stream):
    list(islice(stream, 5))
    stream.load_state_dict(stream.state_dict())
    return stream


@apart
def test_what_lanes_would_change_is_dealt_in_its_own_order():
    rows, mixed = source(0, [9, 14]), interleave_datasets([source(0, [9, 14]), source(1, [30, 5])])
    for stream in [
        *(rows.take(12), rows.skip(4), rows.repeat(2), source(0, [20]), mixed.filter(is_kept)),
        rows.map(lambda _, n: {"id": n}, with_indices=True),
        rows.map(lambda batch: {"id": [sum(batch["id"])]}, batched=True, batch_size=None),
        rows.batch(4).map(lambda batch: {"id": len(batch["id"])}),
        mixed.map(twice, batched=True),
        rows.filter(lambda _, rng: rng.random() < 2, fn_kwargs={"rng": random.Random(0)}),
        with_own_place(source(0, [9, 14])),
    ]:
        loader = DataLoader(stream, 4, collate_fn=ids, topology=Topology(0, 2), tail="exact")
        expected = ids(stream)
        assert (flat(loader), way(loader)) == (expected[::2], "rows")
    loader = DataLoader(rows := rows.shuffle(seed=0), 4, collate_fn=ids, split="stride")
    assert (flat(loader), way(loader)) == (ids(rows), "rows")


def _gathered(rank):
    mixed = interleave_datasets([source(0, [9, 14]), source(1, [30, 5])], [0.4, 0.6], seed=0)
    for stream in (source(0, [9, 14, 2]).map(marked), mixed):
        loader = DataLoader(stream, 4, shard=True)
        assert [n for batch in loader for n in loader.gather(batch["id"]).tolist()] == ids(stream)
    assert way(DataLoader(mixed, 4, shard=True, tail="pad")) == "lanes"


def test_a_stream_with_no_shuffle_keeps_its_order():
    run_ranks(2, _gathered)


@pytest.mark.parametrize("arguments", [{}, {"tail": "pad"}, {"num_workers": 2}])
@apart
def test_so_it_does_on_one_rank(arguments):
    stream, workers = source(0, [9, 14, 2]), arguments.get("num_workers", 0)
    theirs = data.DataLoader(stream, 4, collate_fn=ids, num_workers=workers)
    assert list(DataLoader(stream, 4, collate_fn=ids, shard=True, **arguments)) == list(theirs)


SEEN = set()


def is_new(row):
    return not (row["id"] % 1000 in SEEN or SEEN.add(row["id"] % 1000))


class Carries:
    """Gives every seventh row, counted across batches."""

    def __init__(self):
        self.rest = []

    def __call__(self, batch):
        rows = self.rest + batch["id"]
        self.rest = rows[len(rows) // 7 * 7 :]
        return {"id": rows[: len(rows) // 7 * 7 : 7]}


def packs(batch):
    return {"id": batch["id"][: len(batch["id"]) // 5 * 5 : 5]}


def padded(batch):
    return {"id": batch["id"], "most": [max(batch["id"])] * len(batch["id"])}


@apart
def test_functions_that_lanes_would_change_are_found_and_left_as_they_were():
    def rows(sizes=(150, 90)):
        return source(0, sizes).shuffle(seed=0, buffer_size=10)

    def counting():
        count = 0

        def keeps(_):
            nonlocal count
            return (count := count + 1) % 5

        return rows().filter(keeps)

    for make in [
        lambda: SEEN.clear() or rows().filter(is_new),
        counting,
        lambda: rows().map(Carries(), batched=True, batch_size=10),
        lambda: rows([3] * 30).map(packs, batched=True),  # Each shard would lose all its rows.
        lambda: rows().map(padded, batched=True, batch_size=8),
        lambda: concatenate_datasets([rows(), source(1, [9, 9]).shuffle(seed=0)]),
    ]:
        expected, loader = ids(make()), DataLoader(make(), 4, collate_fn=ids, shard=True)
        assert (flat(loader), way(loader)) == (expected, "rows")
    for stream in (rows().map(packs, batched=True), rows([3] * 30).map(twice, batched=True)):
        loader = DataLoader(stream, 4, collate_fn=ids, shard=True)
        assert (len(flat(loader)), way(loader)) == (len(ids(stream)), "lanes")


@apart
def test_unasked_it_gives_torchs_batches():
    for arguments in ({}, {"shard": False}, {"shard": False, "topology": Topology(1, 2)}):
        loader = DataLoader(usual(), 8, collate_fn=ids, **arguments)
        assert list(loader) == list(data.DataLoader(usual(), 8, collate_fn=ids))


@apart
def test_a_framework_may_bind_after_a_look_and_a_run_that_has_begun_keeps_its_way():
    expected = list(DataLoader(usual(), 8, collate_fn=ids, shard=True, seed=4))
    for keeps_iterator in (False, True):
        loader = DataLoader(stream := usual(), 8, collate_fn=ids)
        next(look := iter(loader))
        look = look if keeps_iterator else None
        loader.state_dict()
        Driver(loader).bind(seed=4)
        assert list(loader.preview()) == list(loader) == expected
        assert loader.dataset is stream and way(loader) == "lanes"
        assert way(copy.deepcopy(loader)) == way(pickle.loads(pickle.dumps(loader))) == "lanes"

    first = DataLoader(usual(), 8, collate_fn=ids)
    head = flat(islice(first, 3))
    rest = simulate(usual, 2, 4, None, first.state_dict(), collate_fn=ids)
    assert sorted(head + flat(rest.steps)) == ids_in(usual())


@apart
def test_a_state_of_lanes_is_refused_by_another_pipeline_and_changes_nothing():
    saved = DataLoader(usual(), 8, collate_fn=ids, shard=True)
    real_rows(saved, 3)
    for stream, arguments, words in [
        (usual().take(50), {"shard": True}, "by lanes"),
        (usual(), {"shard": False}, "by lanes"),
        (usual().shuffle(seed=9), {}, "other data or settings"),
        (usual(stop="all_exhausted"), {}, "other data or settings"),
    ]:
        loader = DataLoader(stream, 8, collate_fn=ids, **arguments)
        first = next(iter(loader))
        with pytest.raises(StateError, match=words):
            loader.load_state_dict(saved.state_dict())
        assert next(iter(loader)) == first


@pytest.mark.parametrize("workers", [0, 2])
@apart
def test_the_streams_own_seed_and_epoch_decide_the_shuffle(workers):
    def make(seed=0):
        stream = source(0, [20] * 4).shuffle(seed=seed)
        arguments = {"num_workers": workers, "persistent_workers": workers > 0}
        return DataLoader(stream, 8, collate_fn=ids, shard=True, **arguments)

    counting, naming = make(), make()
    epochs = [list(counting) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2] and epochs[0] != list(make(1))
    assert counting.dataset.epoch == 2
    for epoch in (2, 1):
        naming.dataset.set_epoch(epoch)
        assert list(naming) == epochs[epoch]
    naming.dataset.set_epoch(0)
    head, resumed = real_rows(naming, 3), make()
    resumed.load_state_dict(naming.state_dict())
    assert head + list(resumed) == epochs[0]


@apart
def test_a_shuffles_buffer_is_what_a_process_holds(tmp_path):
    for buffer in (100, 3000):
        log = Logged(int, tmp_path / "log")
        rows = source(0, [900] * 10).filter(lambda row: log(row["id"]) >= 0)  # noqa: B023
        next(iter(DataLoader(rows.shuffle(seed=0, buffer_size=buffer), 10, shard=True)))
        assert buffer <= len(log.calls()) <= 2.5 * buffer


def numbered(batch, indices):
    columns = zip(batch["id"], batch["n"], indices, strict=True)
    return {"id": [row + 10**6 * (index + 100 * n) for row, n, index in columns]}


@pytest.mark.parametrize("kind", ["table", "parquet"])
@apart
def test_indices_count_over_all_shards(tmp_path, kind):
    def make():
        rows = source(0, [20, 5, 12], kind, tmp_path).add_column("n", [*range(100, 137)])
        return concatenate_datasets([rows, rows]).map(numbered, batched=True, with_indices=True)

    loader = loader_of(make(), ranks=2, tail="pad")
    real_rows(loader, 1)
    assert way(loader) == "lanes"
    assert sorted(in_pieces(make, [(2, 3, 4, 0), (3, 2, None, 0)], tail="pad")) == ids_in(make())


def noisy(row):
    return {"noise": np.random.default_rng().random(), "seeded": random.random()}


@apart
def test_last_maps_may_draw_in_any_way_and_features_and_formats_hold():
    def make():
        wide = source(1, [12, 8]).map(marked)._resolve_features().filter(bool)
        return interleave_datasets([source(0, [20]), wide]).shuffle(seed=0).map(noisy)

    whole, first = (simulate(make, 1, 4, steps).batches for steps in (None, 3))
    rest = simulate(make, 1, 4, None, simulate(make, 1, 4, 3).states).batches
    seen = [
        [(row["id"], row["mark"], row["seeded"]) for row in flat(job[0])]
        for job in (whole, first, rest)
    ]
    assert seen[0] == seen[1] + seen[2]
    assert {(n, mark) for n, mark, _ in seen[0]} >= {(0, None), (10_001, 10_001 % 7)}

    for stream in (usual(), usual(batched=True)):
        stream = stream.cast(datasets.Features({"id": datasets.Value("float32")}))
        row = next(iter(DataLoader(stream.with_format("torch"), None, shard=True)))
        assert row["id"].dtype == next(iter(stream.with_format("torch")))["id"].dtype
        assert isinstance(row["id"], torch.Tensor)


@apart
def test_an_endless_interleaving_is_a_mixture_whose_weights_can_be_set():
    inner = interleave_datasets([source(0, [30] * 3), source(1, [50])])
    rows = interleave_datasets([inner, source(2, [9, 9])], [0.5, 0.5], seed=0).map(dict)
    stream = ShardedStream(rows, endless=True)
    batches = iter(DataLoader(stream, 400, collate_fn=ids))
    assert stream.weights == (0.25, 0.25, 0.5)
    assert abs(by_source(next(batches))[2] - 200) <= 2
    stream.set_weights([0, 1, 0])
    assert by_source(next(batches)) == {1: 400}
    with pytest.raises(TypeError, match="not mixtures themselves"):
        ShardedStream.mix([ShardedStream(rows)], [1])


def thinned(batch):
    """The first rows of all shards stay, so that a look finds nothing."""
    return {"id": [n for n in batch["id"] if n < 70_000 or n % 1000 < 70]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [ShardedStream, lambda rows: rows])
@apart
def test_stages_that_shift_an_interleavings_shares_raise_and_can_be_moved(wrap, workers):
    def make(before, after):
        parts = [before(source(number, [300] * 40)) for number in (0, 7)]
        rows = wrap(after(interleave_datasets(parts).shuffle(seed=0)))
        return DataLoader(rows, 50, collate_fn=ids, shard=True, num_workers=workers)

    def thin(rows):
        return rows.map(thinned, batched=True)

    loader, found = make(lambda rows: rows, thin), []
    with pytest.raises(ValueError, match="pack each source before it is interleaved"):
        found.extend(loader)
    (moved := make(thin, lambda rows: rows)).load_state_dict(loader.state_dict())
    assert found + list(moved) == list(make(thin, lambda rows: rows))


@apart
def test_a_filter_that_treats_the_sources_alike_shifts_nothing():
    found = ids(ShardedStream(usual(stop="all_exhausted").filter(is_kept)))
    assert set(found) == {n for n in USUAL if n % 3}


async def later(row):
    return row


@apart
def test_a_loader_that_has_run_an_async_map_can_be_pickled():
    loader = DataLoader(usual(later), 8, collate_fn=ids, shard=True)
    assert sorted(flat(loader)) == USUAL
    assert list(pickle.loads(pickle.dumps(loader))) == list(loader)


@apart
def test_a_missing_private_part_names_the_versions_that_work():
    rows = source(0, [5, 5]).shuffle(seed=0)
    del rows._ex_iterable.buffer_size
    for build in (partial(ShardedStream, rows), lambda: list(DataLoader(rows, shard=True))):
        with pytest.raises(RuntimeError, match=r"datasets 4\.0 to"):
            build()
