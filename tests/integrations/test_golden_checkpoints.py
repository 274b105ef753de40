"""Under each framework, a run has a release's order and goes on from its checkpoint files."""

import pytest

from tests.golden import cases, checkpoints, jobs, runs, scripts, scripts_format_3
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


@pytest.mark.newest  # Older versions of datasets shuffle in another order.
def test_hugging_face_streams():
    import datasets  # noqa: F401  Another test has usually paid for this already.

    golden, table = runs.read("hugging_face"), cases.HUGGING_FACE
    found = run_apart(lambda: {name: runs.found(table[name], golden[name]) for name in table})
    assert found == {name: runs.expected(case) for name, case in golden.items()}


@pytest.mark.newest
@pytest.mark.parametrize("ranks", [2, 3])
def test_released_scripts_over_hugging_face_streams(ranks):
    import datasets  # noqa: F401

    scripts.assert_released(scripts.HUGGING_FACE, runs.read("scripts_hugging_face"), ranks)
    scripts.assert_released(
        scripts_format_3.HUGGING_FACE, runs.read("format_3_hugging_face"), ranks
    )
