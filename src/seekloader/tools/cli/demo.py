"""`seekloader demo`: kill a training job, resume it on other ranks, and measure the damage."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from seekloader.tools.audit.launch import free_port
from seekloader.tools.cli.text import fail, plain

LOADERS = {"seekloader": "seekloader.DataLoader", "torch": "torch's DataLoader"}
ROWS, CONTEXT, GLOBAL_BATCH, EPOCHS = 1920, 32, 48, 2
STEPS = EPOCHS * ROWS // GLOBAL_BATCH
KILL_STEP = 58

_ROUNDING = 1e-9  # Sums of doubles in another order differ by far less than this.
_TIMEOUT = 240
_LARGEST_TEXT = 2**22
_LEGS = {
    "unbroken": "unbroken: 2 ranks x 24, 1 worker",
    "killed": "killed:   2 ranks x 24, 1 worker",
    "resumed": "resumed:  3 ranks x 16, 0 workers",
}


class Damage(NamedTuple):
    repeated: int
    lost: int
    weights: float

    @property
    def none(self) -> bool:
        return self.repeated == self.lost == 0 and self.weights < _ROUNDING


class _JobError(Exception):
    pass


def run(text_file: Path | None) -> int:
    console = Console(highlight=False, markup=False, emoji=False)
    try:
        text = _read_text(text_file)
    except (OSError, ValueError) as error:
        return fail("demo", error)
    console.print(
        f"Training a byte-level language model with DDP on {ROWS:,} passages of "
        f"{plain(text_file or 'the Python help text')}, once for each loader."
    )
    # Torch's workers make sockets in this folder, and hang if a socket's path is over 104 bytes.
    parent = None if len(tempfile.gettempdir()) <= 40 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="seekloader-demo-", dir=parent) as name:
        folder = Path(name)
        (folder / "text").write_bytes(text)
        try:
            with _Bars(console) as bars:
                _torchrun(folder, "first", 2, bars)
                console.print(f"Sent SIGKILL at step {KILL_STEP} of {STEPS}, in the second epoch.")
                _torchrun(folder, "resume", 3, bars)
        except _JobError as error:
            fail("demo", error, lines=True)
            return 1
        damage = {kind: measure(folder, kind) for kind in LOADERS}
    table = Table("loader", title="The resumed run against the unbroken one")
    for column in ("samples repeated", "samples lost", "weight difference"):
        table.add_column(column, justify="right")
    for kind, found in damage.items():
        cells = (str(found.repeated), str(found.lost), f"{found.weights:.1e}")
        table.add_row(LOADERS[kind], *cells, style="green" if found.none else "red")
    console.print(table)
    console.print(
        f"The weight difference is the largest in any parameter; below {_ROUNDING:.0e} it is "
        "rounding. Torch's loader has no state to save, so it starts its epoch again."
    )
    return 0 if damage["seekloader"].none else 1


def measure(folder: Path, kind: str) -> Damage:
    whole, resumed = (
        json.loads((folder / f"{kind}-{name}.json").read_text()) for name in ("unbroken", "resumed")
    )
    wanted, got = (Counter(row for step in run["rows"] for row in step) for run in (whole, resumed))
    weights = max(abs(a - b) for a, b in zip(whole["weights"], resumed["weights"], strict=True))
    return Damage((got - wanted).total(), (wanted - got).total(), weights)


def _read_text(text_file: Path | None) -> bytes:
    if text_file is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    with text_file.open("rb") as file:
        text = file.read(_LARGEST_TEXT)
    if len(text) <= CONTEXT:
        raise ValueError(f"{text_file} has {len(text)} bytes. Give a file of more than {CONTEXT}.")
    return text


class _Bars(Progress):
    """One bar for each leg of the demo."""

    def __init__(self, console: Console) -> None:
        columns = (TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn())
        super().__init__(*columns, TextColumn("{task.fields[loss]}"), console=console)
        self._bars = {
            name: self.add_task(text, total=STEPS, loss="") for name, text in _LEGS.items()
        }

    def follow(self, log: Path) -> dict[str, int]:
        """Show, and return, the latest step of each leg."""
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        latest = {name: (step, loss) for name, step, loss in map(json.loads, lines)}
        for name, (step, loss) in latest.items():
            self.update(self._bars[name], completed=step, loss=f"loss {loss:.2f}")
        return {name: step for name, (step, _) in latest.items()}


def _torchrun(folder: Path, leg: str, ranks: int, bars: _Bars) -> None:
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
        *("-m", "seekloader.tools.cli.demo_job", str(folder), leg),
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    env["TMPDIR"] = str(folder)  # A killed job cannot remove its own temporary files.
    with (folder / "output").open("w") as output:
        job = subprocess.Popen(command, env=env, stdout=output, stderr=output, cwd=folder)
    deadline = time.monotonic() + _TIMEOUT
    try:
        while job.poll() is None and time.monotonic() < deadline:
            if bars.follow(folder / "progress").get("killed") == KILL_STEP and leg == "first":
                _kill(job, folder)
                return
            time.sleep(0.1)
    finally:
        job.terminate()  # Torchrun passes this on to the ranks.
        job.wait()
    bars.follow(folder / "progress")
    if job.returncode or leg == "first":
        tail = (folder / "output").read_text(errors="replace")[-3000:]
        raise _JobError(f"the training job failed or timed out. Its last output:\n{tail}")


def _kill(job: "subprocess.Popen[bytes]", folder: Path) -> None:
    job.kill()
    for path in folder.glob("*.pid"):
        # Torchrun makes each rank the leader of a process group, which holds its workers too.
        with suppress(ProcessLookupError):
            os.killpg(int(path.stem), signal.SIGKILL)
        path.unlink()
