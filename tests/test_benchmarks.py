"""Each script in benchmarks/ runs at a tiny size, so that none rots. No figure is judged."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.support.ranks import run_apart

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = [
    path
    for path in sorted(FOLDER.rglob("*.py"))
    if 'if __name__ == "__main__"' in path.read_text()
    and not path.match("frameworks/verl_cases.py")  # frameworks/table.py runs it.
]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(FOLDER)))
def test_a_benchmark_runs_at_a_tiny_size(script, capfd):
    def run():
        sys.argv = [str(script), "--tiny"]
        sys.path.insert(0, str(script.parent))
        runpy.run_path(str(script), run_name="__main__")

    run_apart(run)
    assert capfd.readouterr().out.strip()
