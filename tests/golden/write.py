"""Add to the golden files what a release gives for the cases that they lack.

    git worktree add ../release RELEASE
    PYTHONPATH=../release/src python -m tests.golden.write [NAME ...]

A name is that of a golden file. Cases that a file holds already are left as they are.
`scripts_first_release` is for the release of format 1, commit 4d1cd37, the names that begin with
`format_3` are for commit 012e6d6, those with `release_3` for release 0.3, and the others for the
release of format 2, commit 559275a.
"""

import sys
from importlib import import_module

import tests.conftest  # noqa: F401  It makes forking safe.

# isort: split
import seekloader

# A release has to import the cases and their helpers too.
if not hasattr(seekloader, "ShardedStream"):
    seekloader.ShardedStream = None
if not hasattr(seekloader, "Driver"):
    seekloader.Driver = None
    sys.modules["seekloader.tools.audit.launch"] = import_module("seekloader.audit.ports")

from tests.golden import (
    cases,
    checkpoints,
    jobs,
    runs,
    scripts,
    scripts_format_3,
    scripts_release_3,
)
from tests.support.ranks import run_apart, run_ranks


def lacking(name, table):
    return {key: case for key, case in table.items() if key not in runs.read(name)}


def record_all(table):
    return {key: runs.record(case) for key, case in table.items()}


def write_apart(name, table):
    runs.add(name, run_apart(record_all, lacking(name, table)))


def write_ranks(name, table):
    ranks = run_ranks(2, lambda _: record_all(lacking(name, table)))
    runs.add(name, {key: [records[key] for records in ranks] for key in ranks[0]})


def write_checkpoints(name, table):
    def record_jobs():
        jobs.import_framework(name)
        return {key: checkpoints.record(job) for key, job in lacking(name, table).items()}

    runs.add(name, run_apart(record_jobs))


def write_scripts(name, table):
    runs.add(name, {key: scripts.record(script) for key, script in lacking(name, table).items()})


FILES = {
    **{name: (write_scripts, table) for name, table in scripts.SCRIPTS.items()},
    **{name: (write_scripts, table) for name, table in scripts_format_3.SCRIPTS.items()},
    **{name: (write_scripts, table) for name, table in scripts_release_3.SCRIPTS.items()},
    **{name: (write_apart, table) for name, table in cases.ONE_PROCESS.items()},
    "hugging_face": (write_apart, cases.HUGGING_FACE),
    "two_ranks": (write_ranks, cases.TWO_RANKS),
    **{name: (write_checkpoints, table) for name, table in jobs.JOBS.items()},
}

if __name__ == "__main__":
    print(f"Writing with {seekloader.__file__}")
    for name in sys.argv[1:] or FILES:
        write, table = FILES[name]
        write(name, table)
