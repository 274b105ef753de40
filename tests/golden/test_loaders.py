"""Each kind of loader gives a release's batches, from the start and from the release's states."""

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
from tests.support.ranks import run_ranks

SCRIPTS = scripts.SCRIPTS | scripts_format_3.SCRIPTS | scripts_release_3.SCRIPTS


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, table in cases.ONE_PROCESS.items() for name in table]
)
def test_one_process(kind, name):
    case, golden = cases.ONE_PROCESS[kind][name], runs.read(kind)[name]
    found, expected = runs.found(case, golden), runs.expected(golden)
    assert runs.comparable(case, found) == runs.comparable(case, expected)


def test_two_ranks():
    golden = runs.read("two_ranks")

    def run(rank):
        return {
            name: runs.found(case, golden[name][rank]) for name, case in cases.TWO_RANKS.items()
        }

    for rank, found in enumerate(run_ranks(2, run)):
        expected = {name: runs.expected(parts[rank]) for name, parts in golden.items()}
        for name in golden:
            for cut, steps in runs.comparable(cases.TWO_RANKS[name], expected[name], rank).items():
                assert without_long_padding(found[name][cut], expected[name]["start"]) == (
                    without_long_padding(steps, expected[name]["start"])
                ), (name, cut)
        assert found.keys() == expected.keys()


def without_long_padding(steps, unbroken):
    """Version 1 padded a short stream with its last batch at every step, which was a fault.

    Only the rows of such steps are left out, from the second on.
    """
    heads, rows = zip(*(step.split(" [", 1) for step in unbroken), strict=True)
    repeats = {heads[n] for n in range(2, len(rows)) if rows[n] == rows[n - 1] == rows[n - 2]}
    repeats = {head.rsplit(" ", 1)[0] for head in repeats if not head.endswith(" 0")}
    return [head if (head := " ".join(step.split()[:2])) in repeats else step for step in steps]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("kind", [kind for kind in SCRIPTS if "hugging" not in kind])
def test_a_released_script_resumes_as_it_was_written(kind, ranks):
    scripts.assert_released(SCRIPTS[kind], runs.read(kind), ranks)


def test_distributed_checkpoint():
    jobs.import_framework("dcp")
    checkpoints.assert_released(jobs.JOBS["dcp"], runs.read("dcp"))
