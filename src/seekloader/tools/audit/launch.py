"""Real gloo ranks on loopback, watched for hangs, and ended with all that they started."""

import gc
import json
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import reduce
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from seekloader.errors import DataWarning
from seekloader.ranks.store import SharedKeys
from seekloader.ranks.topology import has_process_group
from seekloader.tools.audit.parts import CPU_VARIABLES, forget_frameworks

Heartbeat = Callable[[str], None]
RankJob = Callable[[Heartbeat], Iterator[Any]]
"""Runs on each rank and yields results. It says what it is doing, which also shows it is alive."""

_POLL, _GRACE = 0.1, 2.0
_LONG = timedelta(days=1)  # The parent keeps the time, and can tell which rank is stuck where.
_FRAMES = 6
_WARNINGS = "warnings"
_AUDIT = os.path.dirname(__file__) + os.sep
_PACKAGE = str(Path(__file__).parents[2]) + os.sep


class RankFailure(NamedTuple):
    rank: int
    doing: str
    what: str
    """One line: the exception, or how the rank ended."""
    detail: str
    raised: bool
    refusal: str | None = None
    """Seekloader's own words, if it was what raised or waited: a cause, and then a fix."""

    @property
    def in_short(self) -> str:
        return f"it raises {self.what.partition(':')[0]}" if self.raised else self.what

    def __str__(self) -> str:
        return f"Rank {self.rank} failed while {self.doing}: {self.what}\n{self.detail}".rstrip()


class LaunchResult(NamedTuple):
    results: list[list[Any]]
    """For each result that all ranks yielded, the ranks' values."""
    failure: RankFailure | None


class Launcher:
    """Runs one job after another, each on new ranks, and collects their `DataWarning`s."""

    def __init__(self, timeout: float, progress: Callable[[str], None] | None) -> None:
        self._timeout, self._progress = timeout, progress
        self.warnings: dict[str, str] = {}
        """By their text without digits: those that differ in a rank or an epoch count once."""

    def run(self, world_size: int, job: RankJob, warn_as: str | None = None) -> LaunchResult:
        """Run `job` until all ranks end, one fails, or none speaks within the timeout.

        Warnings are kept if there is a `warn_as` to put before them.
        """
        with tempfile.TemporaryDirectory(prefix="seekloader-check-") as folder:
            ranks: list[_RankProcess] = []
            try:
                port = free_port()
                for rank in range(world_size):
                    ranks.append(_RankProcess(rank, world_size, Path(folder), port, job))
                failure = self._follow(ranks)
            finally:
                _stop(ranks)
            if failure is None and not all(rank.done for rank in ranks):
                failure = _hang(ranks, self._timeout)
            if warn_as is not None:
                for text in map(json.loads, _read(Path(folder, _WARNINGS)).split("\n")[:-1]):
                    self.warnings.setdefault(re.sub(r"\d+", "", text), warn_as + text)
        results = zip(*(rank.results for rank in ranks), strict=False)
        return LaunchResult(list(map(list, results)), failure)

    def _follow(self, ranks: list["_RankProcess"]) -> RankFailure | None:
        deadline = time.monotonic() + self._timeout
        while not all(rank.done for rank in ranks):
            if wait([rank.pipe for rank in ranks if not rank.done], _POLL):
                deadline = time.monotonic() + self._timeout
            if failures := [failure for rank in ranks if (failure := rank.listen())]:
                for rank in ranks:
                    rank.listen()  # Results that were sent just before.
                # A rank that dies makes the others raise in their collectives.
                return min(failures, key=lambda failure: failure.raised)
            if time.monotonic() > deadline:
                break
            if self._progress is not None:
                self._progress(f"{len(ranks)} rank(s): {ranks[0].doing}")
        return None


class ImportedFunction:
    """The function `module:name` or `path/to/file.py:name`, imported only where it is called."""

    def __init__(self, text: str) -> None:
        module, _, self._name = text.rpartition(":")
        self._text, self._folder = text, os.getcwd()
        if module.endswith(".py"):
            self._folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
        self._module = module
        if not module or module.startswith(".") or not self._name.replace(".", "_").isidentifier():
            raise ValueError(f"Expected module:function, such as train:make_loader, not {text!r}.")

    def __str__(self) -> str:
        return self._text

    def __call__(self, *arguments: Any) -> Any:
        return self.resolve()(*arguments)

    def resolve(self) -> Callable[..., Any]:
        if self._module not in sys.modules and self._folder not in sys.path[:1]:
            sys.path.insert(0, self._folder)
        module = sys.modules.get(self._module) or import_module(self._module)
        function: Any = reduce(getattr, self._name.split("."), module)
        if not callable(function):
            raise TypeError(f"{self} is a {type(function).__name__}, not a function.")
        return function  # type: ignore[no-any-return]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def can_fork() -> bool:
    """Forked ranks take any callable, but would inherit a process group or a CUDA context."""
    return sys.platform == "linux" and not (has_process_group() or torch.cuda.is_initialized())


class _RankProcess:
    """The parent's view of one rank."""

    def __init__(self, rank: int, world_size: int, folder: Path, port: int, job: RankJob) -> None:
        context: Any = multiprocessing.get_context("fork" if can_fork() else "spawn")
        self.rank, self.doing, self.done = rank, "starting", False
        self.results: list[Any] = []
        self.log, self.stack = folder / f"{rank}.log", folder / f"{rank}.stack"
        self.pipe, theirs = context.Pipe()
        arguments = (rank, world_size, folder, port, job, theirs, os.getpid())
        self.process = context.Process(target=_rank_main, args=arguments)
        self.process.start()
        theirs.close()

    def listen(self) -> RankFailure | None:
        alive = self.process.is_alive()
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                kind, value = self.pipe.recv()
                if kind == "error":
                    what, detail, refusal = value
                    return RankFailure(self.rank, self.doing, what, detail, True, refusal)
                if kind == "result":
                    self.results.append(value)
                elif kind == "doing":
                    self.doing = value
                else:
                    self.done = True
        if alive or self.done:
            return None
        code, output = self.process.exitcode, _read(self.log)[-2000:]
        ended = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return RankFailure(self.rank, self.doing, f"its process {ended}", output, raised=False)


def _hang(ranks: list[_RankProcess], timeout: float) -> RankFailure:
    stacks = {rank: _read(rank.stack) for rank in ranks if not rank.done}
    waits = {rank: _read(rank.stack.with_suffix(".wait")) for rank in stacks}
    # Ranks that wait in a collective or in the loader are waiting for the one that is stuck.
    stuck = min(stacks, key=lambda rank: ("distributed_c10d" in stacks[rank], bool(waits[rank])))
    if waits[stuck]:
        what = "it waits until the process group's timeout"
        return RankFailure(
            stuck.rank, stuck.doing, what, "", False, f"It is waiting {waits[stuck]}"
        )
    what = (
        f"it hangs: timed out after {timeout:g} seconds without progress. If it is only slow, "
        "raise the timeout."
    )
    return RankFailure(stuck.rank, stuck.doing, what, stacks[stuck], raised=False)


def _stop(ranks: list[_RankProcess]) -> None:
    try:
        for rank in ranks:
            with suppress(OSError):
                rank.pipe.send(None)
        deadline = time.monotonic() + _GRACE
        while any(rank.process.is_alive() for rank in ranks) and time.monotonic() < deadline:
            time.sleep(0.005)
    finally:
        for rank in ranks:
            _kill_group(rank.process.pid)
            rank.process.kill()
            rank.process.join()
            rank.pipe.close()


def _kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def _rank_main(
    rank: int, world_size: int, folder: Path, port: int, job: RankJob, pipe: Connection, parent: int
) -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # Workers and whatever else it starts can now be ended with it.
    gc.freeze()
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = open(log, "w", buffering=1, errors="replace")  # noqa: SIM115
    _record_warnings(folder / _WARNINGS)
    arguments = (pipe, parent, folder / f"{rank}.stack")
    watchdog = threading.Thread(target=_watchdog, args=arguments, daemon=True)
    watchdog.start()
    try:
        _join(rank, world_size, folder, port)
        for result in job(lambda doing: pipe.send(("doing", doing))):
            pipe.send(("result", result))
            dist.barrier()
        gc.collect()  # Workers end by themselves, and tidy up.
        pipe.send(("done", None))
    except BaseException as error:
        pipe.send(("error", _explain(error)))
    watchdog.join()  # Leaving first would make the other ranks fail too.


def _record_warnings(path: Path) -> None:
    """Through a file, since any thread or forked worker may warn."""
    show = warnings.showwarning

    def record(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        show(message, category, *where, **more)
        if issubclass(category, DataWarning):
            with path.open("a") as file:
                file.write(json.dumps(str(message)) + "\n")

    # A fork has its parent's filters, under which a warning may be hidden, or end the check.
    warnings.simplefilter("always", DataWarning)
    warnings.showwarning = record


def _join(rank: int, world_size: int, folder: Path, port: int) -> None:
    """Become what torchrun would have started, with the process group already made."""
    os.environ.update(
        CPU_VARIABLES,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
    if sys.platform != "win32":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)  # A fork has none of the parent's OpenMP threads.
    forget_frameworks()
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, _LONG, world_size, rank)
    # A factory that is shared with a training script may ask for a group, even one on GPUs.
    dist.init_process_group = lambda *_, **__: None


def _watchdog(pipe: Connection, parent: int, stack: Path) -> None:
    """End this rank and its children when the parent says so, or is gone."""
    with suppress(EOFError, OSError):
        while not pipe.poll(_POLL) and os.getppid() == parent:
            pass
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack.write_text(_format(traceback.extract_stack(frame)), errors="replace")
        stack.with_suffix(".wait").write_text(_awaited(frame))
    children = multiprocessing.active_children()
    for child in children:
        child.kill()
    for child in children:
        child.join(_GRACE / 2)
    _kill_group(os.getpid())
    os._exit(0)


def _awaited(innermost: FrameType) -> str:
    """What the loader is waiting for there, in the words of its own timeout."""
    waits = (SharedKeys.wait.__code__, SharedKeys.wait_for.__code__)
    frames = (frame for frame, _ in traceback.walk_stack(innermost) if frame.f_code in waits)
    return next((str(frame.f_locals["what"]) for frame in frames), "")


def _explain(error: BaseException) -> tuple[str, str, str | None]:
    lines = str(error).strip().splitlines() or [""]
    frames = traceback.extract_tb(error.__traceback__)
    if "in DataLoader worker process" in lines[0]:  # Torch puts the worker's traceback here.
        return lines[-1], "\n".join(lines[:-1]), None
    what, detail = f"{type(error).__name__}: {lines[0]}", "\n".join([*lines[1:], _format(frames)])
    return what, detail, " ".join(lines) if _is_refusal(error, frames[-1]) else None


def _is_refusal(error: BaseException, origin: traceback.FrameSummary) -> bool:
    """Whether the library raised it on purpose. It also passes on the errors of workers."""
    ours = origin.filename.startswith(_PACKAGE) and not origin.filename.startswith(_AUDIT)
    passed_on = type(error.__cause__).__name__ == "WorkerTraceback"
    return ours and (origin.line or "").startswith("raise ") and not passed_on


def _format(frames: list[traceback.FrameSummary]) -> str:
    """The innermost frames that the audit called."""
    last = max((i for i, f in enumerate(frames) if f.filename.startswith(_AUDIT)), default=-1)
    theirs = [frame for frame in frames[last + 1 :] if "importlib" not in frame.filename]
    return "".join(traceback.format_list(theirs[-_FRAMES:]))


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
