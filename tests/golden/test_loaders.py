"""Each kind of loader gives a release's batches, from the start and from the release's states."""

import pytest

from tests.golden import cases, checkpoints, jobs, runs
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, table in cases.ONE_PROCESS.items() for name in table]
)
def test_one_process(kind, name):
    golden = runs.read(kind)[name]
    assert runs.found(cases.ONE_PROCESS[kind][name], golden) == runs.expected(golden)


def test_two_ranks():
    golden = runs.read("two_ranks")

    def run(rank):
        return {
            name: runs.found(case, golden[name][rank]) for name, case in cases.TWO_RANKS.items()
        }

    for rank, found in enumerate(run_ranks(2, run)):
        assert found == {name: runs.expected(parts[rank]) for name, parts in golden.items()}


def test_distributed_checkpoint():
    jobs.import_framework("dcp")
    checkpoints.assert_released(jobs.JOBS["dcp"], runs.read("dcp"))
