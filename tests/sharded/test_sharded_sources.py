"""Telling apart the sources of a mixture whose files have the same names."""

from functools import partial
from itertools import permutations

import pytest

from seekloader import ShardedStream, StateError
from tests.support.shards import loader_of, real_rows


def read(shard, language=""):
    return range(3)


def mixed(*folders):
    streams = [ShardedStream([f"{at}/part-{n}" for n in range(3)], read) for at in folders]
    return loader_of(ShardedStream.mix(streams, [1] * len(streams)), 2)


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
