"""Telling apart the sources of a mixture whose files have the same names."""

from functools import partial
from itertools import permutations

import pytest
import torch.distributed as dist

from seekloader import DataLoader, DataWarning, ShardedStream, StateError
from seekloader.loading.sources.sharded import horizons
from tests.support.ranks import run_ranks
from tests.support.shards import flat, loader_of, real_rows


def read(shard, language=""):
    return range(3)


def mixed(*folders, build=loader_of):
    streams = [ShardedStream([f"{at}/part-{n}" for n in range(3)], read) for at in folders]
    return build(ShardedStream.mix(streams, [1] * len(streams)), 2)


@pytest.mark.parametrize("form", ["s3://new/{}/train", "s3://old/{}/train", "/{0}-disk/{0}/train"])
def test_sources_may_move_but_not_change_places(form):
    names = ("web", "code", "books")
    real_rows(saved := mixed(*(f"s3://old/{name}/train" for name in names)), 3)
    for order in permutations(names):
        loader = mixed(*map(form.format, order))
        if order == names:
            loader.load_state_dict(saved.state_dict())
            continue
        with pytest.raises(StateError, match=r"another order.*part-0"):
            loader.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    "now", [("/x/a", "/x/b"), ("/d1/web/v2", "/d2/code/v3"), ("/d2/web/v1", "/d1/code/v2")]
)
def test_folders_that_were_renamed_are_no_swap(now):
    mixed(*now).load_state_dict(mixed("/d1/web/v1", "/d2/code/v2").state_dict())


def test_a_new_source_may_not_take_the_place_of_an_old_one():
    state = mixed("/data/web").state_dict()
    mixed("/data/web", "/data/code").load_state_dict(state, appended=True)
    with pytest.raises(StateError, match="another order"):
        mixed("/data/code", "/data/web").load_state_dict(state, appended=True)


def test_local_files_are_known_by_their_size_whatever_their_folders_are_called(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    for folder, text in ((a, "web"), (b, "code")):
        folder.mkdir()
        (folder / "part-0").write_text(text)
    state = mixed(a, b).state_dict()
    b.rename(c), a.rename(b)
    mixed(b, c).load_state_dict(state)
    with pytest.raises(StateError, match="another order"):
        mixed(c, b).load_state_dict(state)


def test_sources_over_the_same_shards_are_known_by_their_read():
    def make(*languages):
        streams = [ShardedStream(range(4), partial(read, language=one)) for one in languages]
        return loader_of(ShardedStream.mix(streams, [1, 2]))

    with pytest.raises(StateError, match="another order"):
        make("de", "en").load_state_dict(make("en", "de").state_dict())


def test_ranks_do_not_take_the_lengths_of_lanes_from_a_stream_with_the_same_names(monkeypatch):
    monkeypatch.setattr(horizons, "GRACE", 0.2)

    def rows(shard):
        return [(shard, n) for n in range(9 if shard == "/train/0" else 3)]

    def run(rank):
        test, train = (
            DataLoader(
                ShardedStream([f"/{at}/0", f"/{at}/1"], rows, shuffle=False), 3, collate_fn=list
            )
            for at in ("test", "train")
        )
        list(DataLoader(ShardedStream(range(2), read)))  # The ranks have met.
        if rank == 0:
            next(iter(test))
        dist.barrier()
        return real_rows(train)

    first, second = run_ranks(2, run)
    assert len(first) == len(second) == 3 and len(set(flat(first + second))) == 12


def test_ranks_that_list_the_sources_in_other_orders_are_told():
    def run(rank):
        batches = iter(mixed(*["/data/web", "/data/code"][:: 1 - 2 * rank], build=DataLoader))
        with pytest.warns(DataWarning, match="disagree on the loader's order of sources") as told:
            while not told:
                next(batches)

    run_ranks(2, run)
