"""Under each framework, a run has a release's order and goes on from its checkpoint files."""

import re

import pytest

from tests.golden import (
    cases,
    checkpoints,
    jobs,
    runs,
    scripts,
    scripts_format_3,
    scripts_release_3,
)
from tests.support.ranks import run_apart


@pytest.mark.parametrize("framework", [name for name in jobs.JOBS if name not in ("dcp", "verl")])
def test_released_checkpoints(framework):
    jobs.import_framework(framework)
    checkpoints.assert_released(jobs.JOBS[framework], runs.read(framework))


def test_released_checkpoints_of_verl():
    def check():
        jobs.import_framework("verl")
        checkpoints.assert_released(jobs.JOBS["verl"], runs.read("verl"))

    run_apart(check)


# Releases gave each rank its own files with `split_dataset_by_node`, which repeated rows where
# those were uneven, and tied a state to its ranks. Such a run finishes its epoch as it began it,
# and has the same rows by lanes from then on.
BY_NODE = {
    "hugging_face": ("split by shard", "split by row"),
    "scripts_hugging_face": (
        *("by shard", "by shard, between epochs", "by row"),
        *("shuffle", "map and filter, workers"),
    ),
    "format_3_hugging_face": ("map and filter", "uneven, padded", "shuffle, padded"),
}


def of_epoch(lines, epoch):
    return [line for line in lines if line.startswith(f"{epoch} ")]


def rows_in(ranks, epoch):
    """Those of all ranks, without their noise and their padding."""
    found = []
    for line in (line for lines in ranks for line in of_epoch(lines, epoch)):
        _, _, padding, *rows = map(int, re.findall(r"\d+", line))
        found += [row % 100 for row in rows[: len(rows) - padding]]
    return sorted(found)


@pytest.mark.newest  # Older versions of datasets shuffle in another order.
def test_hugging_face_streams():
    import datasets  # noqa: F401  Another test has usually paid for this already.

    golden, table = runs.read("hugging_face"), cases.HUGGING_FACE
    found = run_apart(lambda: {name: runs.found(table[name], golden[name]) for name in table})
    expected = {name: runs.expected(case) for name, case in golden.items()}
    for name in BY_NODE["hugging_face"]:
        got, wanted = found.pop(name), expected.pop(name)
        for cut, saved in golden[name]["resumes"].items():
            epoch = saved["state"]["epoch"]
            if saved["state"]["position"]:
                assert of_epoch(got[cut], epoch) == of_epoch(wanted[cut], epoch), (name, cut)
            assert rows_in([got[cut]], 2) == rows_in([got["start"]], 2)
    assert found == expected


@pytest.mark.newest
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("file", ["scripts_hugging_face", "format_3_hugging_face"])
def test_released_scripts_over_hugging_face_streams(file, ranks):
    import datasets  # noqa: F401

    table, goldens = (scripts.SCRIPTS | scripts_format_3.SCRIPTS)[file], runs.read(file)
    found = scripts.found(table, goldens, ranks)
    for key, wanted in scripts.expected(goldens, ranks).items():
        if key[0] not in BY_NODE[file]:
            assert found[key] == wanted, key
            continue
        assert [of_epoch(r, 0) for r in found[key]] == [of_epoch(r, 0) for r in wanted], key
        assert rows_in(found[key], 1) == rows_in(wanted, 1), key
        assert sum(int(line.split()[2]) for r in found[key] for line in of_epoch(r, 1)) < ranks


@pytest.mark.newest
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_released_pipelines_that_go_by_lanes(ranks):
    import datasets  # noqa: F401

    golden = runs.read("release_3_hugging_face")
    scripts.assert_released(scripts_release_3.PIPELINES, golden, ranks)
