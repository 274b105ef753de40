"""Each kind of loader gives a release's batches, from the start and from the release's states."""

import pytest

from tests.golden import cases, runs
from tests.support.ranks import run_apart, run_ranks


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, table in cases.ONE_PROCESS.items() for name in table]
)
def test_one_process(kind, name):
    golden = runs.read(kind)[name]
    assert runs.found(cases.ONE_PROCESS[kind][name], golden) == runs.expected(golden)


@pytest.mark.parametrize("name", cases.HUGGING_FACE)
def test_hugging_face_streams(name):
    import datasets  # noqa: F401  Imported once, and not in each fork.

    golden = runs.read("hugging_face")[name]
    assert run_apart(runs.found, cases.HUGGING_FACE[name], golden) == runs.expected(golden)


@pytest.mark.parametrize("name", cases.TWO_RANKS)
def test_two_ranks(name):
    golden = runs.read("two_ranks")[name]
    found = run_ranks(2, lambda rank: runs.found(cases.TWO_RANKS[name], golden[rank]))
    assert found == [runs.expected(part) for part in golden]
