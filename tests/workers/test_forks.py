"""What a forked worker inherits: open files, and locks that nobody will release."""

import gc
import json
import logging
import tempfile
import threading
import time

import pytest

from seekloader import DataLoader
from seekloader.workers import pool
from tests.support.data import Rows, flat, take


class Lines(Rows):
    """JSON Lines, read by `seek` from a file that was opened before the fork."""

    def __init__(self, file):
        self.file, self.starts = file, [0]
        while file.readline():
            self.starts.append(file.tell())
        super().__init__(len(self.starts) - 1)

    def __getitem__(self, index):
        self.file.seek(self.starts[index])
        time.sleep(0.0005)
        return json.loads(self.file.readline())["row"]


@pytest.fixture
def path(tmp_path):
    rows = (json.dumps({"row": row, "text": "x" * 3000}) + "\n" for row in range(200))
    (path := tmp_path / "rows.jsonl").write_text("".join(rows))
    return path


@pytest.mark.parametrize("mode", ["rb", "r", "r+b", "a+b"])
def test_each_worker_has_its_own_offset_in_a_file_that_is_read(path, mode):
    with path.open(mode) as file:
        file.seek(0)
        loader = DataLoader(Lines(file), 4, True, seed=0, num_workers=2)
        path.unlink()
        for batch in loader:
            assert batch.tolist() == loader.last_batch.indices


def test_a_worker_goes_on_where_the_file_stood_and_leaves_it_there(path):
    class Next(Rows):
        def __getitem__(self, index):
            return json.loads(file.readline())["row"]

    with path.open() as file:
        file.readline()
        loader = DataLoader(Next(20), 10, num_workers=2, rng=None)
        assert take(loader) == [list(range(1, 11))] * 2
        assert [json.loads(line)["row"] for line in file] == list(range(1, 200))


def test_workers_do_not_overwrite_each_other_in_a_log():
    with tempfile.TemporaryFile(buffering=0) as log:
        descriptor = log.fileno()

        def note(worker):
            with open(descriptor, "wb", buffering=0, closefd=False) as file:
                file.write(b"%d" % worker)

        take(DataLoader(Rows(4), num_workers=2, worker_init_fn=note))
        log.seek(0)
        assert sorted(log.read()) == list(b"01")


@pytest.mark.parametrize("concurrency", [None, 4])
def test_a_long_wait_logs_the_rows_and_the_workers_stack(monkeypatch, caplog, concurrency):
    monkeypatch.setattr(pool, "LONG_WAIT", 0.9)
    lock = threading.Lock()

    class Locked(Rows):
        def __getitem__(self, index):
            return self.use_the_library() if index == 5 else index

        def use_the_library(self):
            lock.acquire(timeout=3)
            return 5

    with lock, caplog.at_level(logging.WARNING):
        loader = DataLoader(Locked(8), 2, num_workers=1, concurrency=concurrency)
        assert flat(take(loader)) == list(range(8))
    (message,) = caplog.messages
    assert "indices [4, 5]" in message
    assert 'multiprocessing_context="spawn"' in message
    assert "in use_the_library" in message


def test_a_workers_collector_leaves_the_parents_objects_alone():
    """To go through them would copy their pages, and finalize the parent's garbage again."""
    inherited = []

    class Collects(Rows):
        def __getitem__(self, index):
            own = []
            return [any(one is wanted for one in gc.get_objects()) for wanted in (inherited, own)]

    loader = DataLoader(Collects(1), None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [[False, True]]
