"""ShardedStream over real files, through `datasets` and without it."""

import gzip
import io
import json
import pickle
import tarfile
from functools import partial, wraps

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from datasets import concatenate_datasets as concatenate
from datasets import interleave_datasets as interleave
from datasets.distributed import split_dataset_by_node

from seekloader import DataLoader, ShardedStream, StateError
from tests.support.ranks import run_apart
from tests.support.shards import flat, loader_of, real_rows, simulate

SIZES = [23, 7, 40, 12]
FINE = hasattr(datasets.IterableDataset, "reshard")
ALL, OTHER = {"stopping_strategy": "all_exhausted"}, {"id": "n", "text": "words"}


def apart(test):
    """Arrow starts threads, which the test process must not have when it forks."""
    return wraps(test)(lambda **arguments: run_apart(partial(test, **arguments)))


def rows_of(part):
    return [{"id": 100 * part + row, "text": "word " * (row % 5)} for row in range(SIZES[part])]


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=10)


def write_lines(path, rows):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_tar(path, rows):
    with tarfile.open(path, "w") as tar:
        for row in rows:
            data, member = str(row["id"]).encode(), tarfile.TarInfo(f"{row['id']}.id")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


FORMATS = {
    "parquet": ("parquet", write_parquet),
    "jsonl": ("json", write_lines),
    "jsonl.gz": ("json", write_lines),
    "tar": ("webdataset", write_tar),
}
IDS = [row["id"] for part in range(len(SIZES)) for row in rows_of(part)]


def files_of(folder, suffix):
    paths = [folder / f"{part}.{suffix}" for part in range(len(SIZES))]
    for part, path in enumerate(paths):
        FORMATS[suffix][1](path, rows_of(part))
    return list(map(str, paths))


def open_files(files, suffix="parquet"):
    # The builder's own module, since its name alone would have `datasets` ask the hub first.
    module = datasets.packaged_modules._PACKAGED_DATASETS_MODULES[FORMATS[suffix][0]][0]
    builder = datasets.load.import_main_class(module)
    cache = str(files[0]) + ".cache"
    return builder(data_files={"train": files}, cache_dir=cache).as_streaming_dataset("train")


def is_kept(row):
    return row["id"] % 3 != 0


def twice(batch):
    return {"id": [2 * n + half for n in batch["id"] for half in (0, 1)]}


def id_of(row):
    return row["id"]


@pytest.mark.parametrize("suffix", FORMATS)
@apart
def test_files_with_filter_and_batched_map_resume_on_other_ranks_and_workers(tmp_path, suffix):
    files = files_of(tmp_path, suffix)

    def make():
        rows = open_files(files, suffix).select_columns("id").filter(is_kept)
        return ShardedStream(rows.map(twice, batched=True, batch_size=4), transform=id_of, window=8)

    first = simulate(make, 2, 3, 7, num_workers=2)
    rest = simulate(make, 3, 5, None, first.states)
    expected = [2 * n + half for n in IDS if n % 3 for half in (0, 1)]
    assert sorted(flat(first.steps + rest.steps)) == expected


def members(path):
    with tarfile.open(path) as tar:
        for member in tar:
            yield tar.extractfile(member).read()


@apart
def test_tar_files_with_a_reader_of_the_users_own_and_one_cut_short(tmp_path):
    files = files_of(tmp_path, "tar")
    make = partial(ShardedStream, files, members, transform=int, window=8)
    assert sorted(flat(loader_of(make(), num_workers=2))) == IDS
    with open(files[2], "r+b") as file:
        file.truncate(1024 * 15 + 513)
    assert sorted(flat(loader_of(make(), max_errors=1))) == [n for n in IDS if not 215 <= n < 300]


@apart
def test_read_gets_the_rows_of_one_row_group(tmp_path):
    stream = ShardedStream(open_files(files_of(tmp_path, "parquet")), lambda rows: [len([*rows])])
    expected = [10, 10, 3, 7, 10, 10, 10, 10, 10, 2] if FINE else SIZES
    assert sorted(flat(loader_of(stream))) == sorted(expected)


def generate(parts):
    for part in parts:
        yield from rows_of(part)


@apart
def test_formats_generators_tables_and_concatenations(tmp_path):
    generated = datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": [0, 1]})
    table = datasets.Dataset.from_list(rows_of(2)).to_iterable_dataset(num_shards=3)
    rows = datasets.concatenate_datasets(
        [generated, table, open_files(files_of(tmp_path, "parquet")[3:])]
    )
    stream = ShardedStream(rows.remove_columns("text").with_format("torch"), lanes=3)
    for one in (stream, pickle.loads(pickle.dumps(stream))):
        assert torch.cat([batch["id"] for batch in DataLoader(one, 8)]).sort()[0].tolist() == IDS


@apart
def test_a_damaged_parquet_file_is_passed_over(tmp_path):
    files = files_of(tmp_path, "parquet")
    (tmp_path / "3.parquet").write_bytes(b"not Parquet at all")
    stream = ShardedStream(open_files(files), transform=id_of)
    assert sorted(flat(loader_of(stream, max_errors=1))) == [n for n in IDS if n < 300]
    with pytest.raises(pa.ArrowInvalid, match=r"3\.parquet"):
        list(loader_of(stream))


@pytest.mark.parametrize("suffix", FORMATS)
@apart
def test_other_or_changed_files_are_refused_by_name_and_moved_ones_are_not(tmp_path, suffix):
    def make(files):
        rows = open_files(files, suffix).select_columns("id")
        return loader_of(ShardedStream(rows, transform=id_of, shuffle=False))

    files = files_of(tmp_path, suffix)
    real_rows(loader := make(files), 2)
    with pytest.raises(StateError, match=rf"another list of shards.*1\.{suffix}"):
        make([files[1], files[0], *files[2:]]).load_state_dict(loader.state_dict())
    (tmp_path / "moved").mkdir()
    resumed = make(files_of(tmp_path / "moved", suffix))
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)) == [4, 5]
    FORMATS[suffix][1](tmp_path / f"0.{suffix}", rows_of(0)[::-1])
    resumed = make(files)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match=rf"0\.{suffix}.*has changed"):
        next(iter(resumed))


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        (lambda rows: rows.take(5), r"take\(\).*Stop the loop"),
        (lambda rows: rows.skip(5), r"skip\(\).*loader\.skip"),
        (lambda rows: rows.repeat(2), r"repeat\(\).*endless=True"),
        (lambda rows: split_dataset_by_node(rows, 0, 2), "split_dataset_by_node.*Leave it out"),
        (lambda rows: rows.shuffle(0).filter(lambda _, n: n > 2, True), "with_indices"),
        (lambda rows: rows.filter(is_kept).add_column("n", [*range(40)]), "add_column"),
        (lambda rows: concatenate([interleave([rows, rows]), rows]), "Concatenate first"),
        (lambda rows: interleave([interleave([rows] * 2, **ALL), rows]), "all sources at once"),
        (lambda rows: interleave([rows, rows], [1, 0], **ALL), "never drawn"),
        (lambda rows: concatenate([rows, rows]).shuffle(), "Pass seed="),
        (lambda rows: concatenate([rows, rows.rename_columns(OTHER)], axis=1), "pairs of files"),
        (lambda rows: rows.batch(3, drop_last_batch=True), "drop_last_batch"),
        (lambda rows: rows.map(dict, batched=True, drop_last_batch=True), "drop_last_batch"),
    ],
)
@apart
def test_a_stage_that_spans_shards_is_refused_with_what_to_write(stage, words):
    rows = datasets.Dataset.from_list(rows_of(2)).to_iterable_dataset(num_shards=2)
    with pytest.raises(ValueError, match=words):
        ShardedStream(stage(rows))
