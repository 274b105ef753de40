"""Stopping a concurrent read before it draws a random number that others could draw.

Reads overlap each other, `transform` and the training step, so which of them got which number from
a shared generator would depend on timing. Comparing a generator's states cannot tell a read's draw
from the loop's dropout. So each draw is intercepted in the thread that makes it, before it is made:

- `random`'s by a profile function, which sees the calls of built-in methods in its own thread;
- torch's by a dispatch mode, which is also a thread's own;
- NumPy's by the lock that a generator takes for each draw, since nothing sees Cython's calls.

A generator that a read makes for itself is not watched, nor is a thread that a read starts. A
profile function misses a call that is made from C, so a dataset that holds such a caller of a draw,
as `partial(random.random)` is, is refused.

All three rest on the insides of a library, so they are tried out before they are relied on.

The profile function also shows `seeks` what reads do with files.
"""

import ctypes
import gc
import io
import os
import random
import struct
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from queue import SimpleQueue
from types import BuiltinMethodType, FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seekloader.errors import show
from seekloader.objects.generators import find_generators, global_generators, spawner_of
from seekloader.objects.walk import search
from seekloader.workers.options import Options
from seekloader.workers.seeks import LOCK_TYPES, OVERTAKEN, Seeker, release_files

_MOVES_A_GENERATOR = {"random", "getrandbits", "seed", "setstate", "manual_seed", "set_state"}
_CALLERS = partial, defaultdict, map, type(iter(int, 0))  # that call a function from C
_HANDS_OVER = {"__exit__", "release", "put"}
_WATCHED_CALLS = frozenset({"seek", "lseek", "open", *_MOVES_A_GENERATOR, *_HANDS_OVER})
_READS_A_FILE = {"read", "read1", "readinto", "readline", "readlines"}
_DESCRIPTORS = getattr(os.lseek, "__self__", None)
"""The owner of `os.lseek` and `os.read`. No call shows its arguments, so it is all descriptors."""
_TURNS_DRAWS_OFF = ("train", "training", "dropout", "dropout_p")  # an operator's, when it is zero

_READ: "ContextVar[_Read | None]" = ContextVar("seekloader_read", default=None)
"""The read that this thread or task is in."""


class Stop(BaseException):
    """Carries an error that is no row's fault past the handlers that retry or replace a row."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Read(Seeker):
    """It has no constructor, since each call in a watched thread costs a microsecond."""

    guard: "ReadGuard"
    argument: Any
    has_opened = False


class _Thread(threading.local):
    mode: "_TorchDraws | None" = None


_THREAD = _Thread()


class ReadGuard:
    """Watches the reads of one `ReadPool`. Once one has been stopped, `check` always raises.

    Args:
        users: What may draw between the reads, such as `transform`.
    """

    def __init__(self, dataset: Any, users: tuple[Any, ...], concurrency: int | None) -> None:
        self._dataset, self._users, self._concurrency = dataset, users, concurrency
        self._names: dict[int, str] = {}  # by each key under which a generator shows in a draw
        self._generators: dict[int, Any] = {}
        self._locks: list[_WatchedLock] = []  # held, so that their ids are not reused
        self._spawners: list[tuple[np.random.SeedSequence, int, Any]] = []
        self._error: RuntimeError | None = None
        self.search()

    @staticmethod
    def of(options: Options) -> "ReadGuard":
        if unseen := _unseen_draws():
            raise _unwatchable(" and ".join(unseen))
        users = (options.collate_fn, options.transform)
        return ReadGuard(options.dataset, users, options.concurrency)

    def search(self) -> bool:
        """Watch the generators that there are now, and say whether any is new."""
        known, of_others = len(self._generators), find_generators(self._users)
        for generator in global_generators().values():
            self._watch(generator, "a global generator")
        for generator in of_others.values():
            self._watch(generator, "a generator of transform or collate_fn")
        self._spawners = []
        for path, generator in find_generators(self._dataset).items():
            self._watch(generator, f"the dataset's generator {path.lstrip('.@')}")
            spawner = spawner_of(generator)
            if spawner is not None and not any(generator is each for each in of_others.values()):
                self._spawners.append((spawner, spawner.n_children_spawned, spawner.pool))
        self._refuse_hidden_draws()
        return len(self._generators) > known

    def _refuse_hidden_draws(self) -> None:
        for path, part in search(self._dataset):
            for draw in gc.get_referents(part) if issubclass(type(part), _CALLERS) else ():
                is_draw = type(draw) is BuiltinMethodType and draw.__name__ in _MOVES_A_GENERATOR
                if is_draw and id(draw.__self__) in self._names:
                    self._error = self._error or RuntimeError(
                        f"The dataset can draw from {self._names[id(draw.__self__)]} through "
                        f"{path.lstrip('.@')}, a {type(part).__name__}, whose calls the loader "
                        f"cannot see. With concurrency={self._concurrency}, a read that did would "
                        "get numbers that no resume could repeat. Write it as a function or a "
                        "lambda, and call that only in transform=."
                    )

    def enter(self, argument: Any) -> None:
        """From now on, this thread or task is in the read of `argument`."""
        read = _Read()
        read.guard, read.argument = self, argument
        _READ.set(read)
        watch_this_thread()

    @staticmethod
    def leave() -> None:
        """The read that was entered last in this thread or task is over."""
        if (read := _READ.get()) is not None and read.file is not None:
            read.forget()
            release_files()

    def check(self) -> None:
        """Raise `Stop` if a read has been stopped, even one that caught that and went on."""
        # NumPy takes no lock to spawn, so that shows only afterwards. If the loader has taken the
        # spawn back meanwhile, the spawner has been set up anew, with another pool.
        for spawner, count, pool in self._spawners:
            if self._error is None and (
                spawner.n_children_spawned != count or spawner.pool is not pool
            ):
                self._error = self._drew("A read", "a child of the dataset's generator")
        if self._error is not None:
            raise Stop(self._error)

    def refuse_draw(self, key: int, argument: Any) -> None:
        if (name := self._names.get(key)) is not None:
            self._stop(self._drew(f"The read of {show(argument)}", name))

    def refuse_seek(self, file: Any, argument: Any) -> NoReturn:
        name = show(getattr(file, "name", file))
        if file is _DESCRIPTORS:
            name = "a descriptor that it has not opened, which may be shared"
        self._stop(
            RuntimeError(
                f"The read of {show(argument)} seeks in {name}, and so does another. With "
                f"concurrency={self._concurrency} they would get each other's bytes. Open the file "
                "in each read, read with os.pread(), hold a lock from the seek to the read, or use "
                "num_workers in place of concurrency."
            )
        )

    def _drew(self, read: str, generator: str) -> RuntimeError:
        return RuntimeError(
            f"{read} draws from or seeds {generator}. With concurrency={self._concurrency} reads "
            "overlap, so its numbers would depend on timing, and no resume could repeat them. Move "
            "the random part into transform=, which is seeded and runs one row at a time. If the "
            "draws do not affect the rows, as with the jitter of a retry, pass rng=None."
        )

    def _stop(self, error: RuntimeError) -> NoReturn:
        stop = Stop(error)
        if self._error is None:
            self._error, error.__cause__ = error, stop  # whose traceback shows the line
        raise stop

    def _watch(self, generator: Any, name: str) -> None:
        self._generators[id(generator)] = generator
        self._names[id(generator)] = name
        if isinstance(generator, torch.Generator):
            self._names[generator._cdata] = name  # type: ignore[attr-defined]
        elif isinstance(generator, np.random.RandomState | np.random.Generator):
            for holder in (generator, generator._bit_generator):  # type: ignore[union-attr]
                self._watch_lock_of(holder, name)  # On NumPy 1, seeding parts their locks.
        elif isinstance(generator, np.random.BitGenerator):
            self._watch_lock_of(generator, name)

    def _watch_lock_of(self, holder: Any, name: str) -> None:
        self._locks.append(lock := _watch_lock(holder))
        self._names[id(lock)] = name


def _unwatchable(library: str) -> RuntimeError:
    return RuntimeError(
        f"With these versions (Python {sys.version.split()[0]}, torch {torch.__version__}, NumPy "
        f"{np.__version__}), concurrent reads that draw from a generator of {library} would go "
        "unnoticed. If yours draw nothing, pass rng=None. Otherwise leave concurrency out."
    )


@cache
def _unseen_draws() -> list[str]:
    """The libraries whose draws are not stopped here, if any."""
    legacy, modern = np.random.RandomState(0), np.random.default_rng(0)
    python, torchs = random.Random(0), torch.Generator()
    draws: list[tuple[str, Callable[[], object]]] = [
        ("random", lambda: python.randint(0, 9)),
        ("NumPy", legacy.rand),
        ("NumPy", modern.random),
        ("torch", lambda: torch.rand(1, generator=torchs)),
    ]
    guard, unseen = ReadGuard((python, legacy, modern, torchs), (), 1), []

    def try_each() -> None:
        for library, draw in draws:
            try:
                guard.enter(library)
                draw()
            except Stop:
                continue
            except Exception:  # A private function of torch's has gone.
                library = "torch"
            unseen.append(library)
        unwatch_this_thread()

    thread = threading.Thread(target=try_each, name="seekloader-probe", daemon=True)
    thread.start()
    thread.join()
    return sorted(set(unseen))


def watch_this_thread() -> None:
    """Have its calls checked whenever its context is that of a read."""
    if sys.getprofile() is not _on_call:  # Python removes a profile function that has raised.
        sys.setprofile(_on_call)
    if _THREAD.mode is None:
        # `with mode` also sets a flag for all threads, which stops torch.compile in the loop.
        torch._C._push_on_torch_dispatch_stack(mode := _TorchDraws())  # type: ignore[no-untyped-call]
        _THREAD.mode = mode


def watch_if_reading() -> None:
    """For a thread that does part of a read's work, in a copy of its context."""
    if _READ.get() is not None:
        watch_this_thread()


def unwatch_this_thread() -> None:
    """A thread must do this before it ends.

    From Python 3.12, every thread's code stays instrumented until the last profile function is
    removed. And torch would drop the mode only once the thread has been joined, for which it takes
    the GIL: if Python is ending by then, that aborts the program.
    """
    release_files()
    if sys.getprofile() is _on_call:
        sys.setprofile(None)
    if _THREAD.mode is not None:  # Unless it is held, torch 2.6 frees it before it returns it.
        torch._C._pop_torch_dispatch_stack(None)
        _THREAD.mode = None


def _on_draw(key: int) -> None:
    if (read := _READ.get()) is not None:
        read.guard.refuse_draw(key, read.argument)


def _on_call(frame: FrameType, event: str, function: Any) -> None:
    if event == "c_call":
        if function.__name__ in _WATCHED_CALLS:
            name, owner = function.__name__, function.__self__
            if name in _MOVES_A_GENERATOR:
                _on_draw(id(owner))
            elif name == "seek":
                _on_seek(owner, frame)
            elif name in ("open", "lseek"):
                _on_descriptor(name, frame)
            elif hasattr(type(owner), "acquire") or type(owner) is SimpleQueue:
                release_files()
    elif event == "call" and frame.f_code.co_name == "seek":
        file = frame.f_locals.get("self")
        if isinstance(file, io.IOBase):  # one that is written in Python, as fsspec's are
            _on_seek(file, frame)
    if OVERTAKEN and (read := _READ.get()) in OVERTAKEN:
        _while_overtaken(read, frame, function if event.startswith("c_") else None)


def _on_seek(file: Any, frame: FrameType) -> None:
    if (read := _READ.get()) is not None and not read.seek(file, frame):
        read.guard.refuse_seek(file, read.argument)


def _on_descriptor(name: str, frame: FrameType) -> None:
    if (read := _READ.get()) is not None:
        read.has_opened |= name == "open"
        if not read.has_opened:
            _on_seek(_DESCRIPTORS, frame)


def _while_overtaken(read: _Read, frame: FrameType, builtin: Any) -> None:
    """Refuse to begin reading in its file, or to return from that."""
    if (frame.f_code.co_name if builtin is None else builtin.__name__) in _READS_A_FILE:
        file = frame.f_locals.get("self") if builtin is None else builtin.__self__
        if file is not None and file is read.file:
            read.guard.refuse_seek(file, read.argument)


class _TorchDraws(TorchDispatchMode):
    supports_higher_order_operators = True


def _on_operator(mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if (parameters := _parameters_if_random(operator)) is not None:
        given = parameters | dict(zip(parameters, args, strict=False)) | kwargs
        if not any(given.get(name) == 0 for name in _TURNS_DRAWS_OFF):
            _on_draw((given.get("generator") or torch.default_generator)._cdata)  # type: ignore[union-attr]
    return operator(*args, **kwargs)


# In the class's body, torch would wrap it in a function that takes a second to import its compiler.
_TorchDraws.__torch_dispatch__ = _on_operator  # type: ignore[method-assign]


@cache
def _parameters_if_random(operator: Any) -> dict[str, Any] | None:
    """Their names and defaults, if the operator may draw."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return None
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


class _WatchedLock:
    """A NumPy generator's lock. Outside of a read it is the lock that it stands for.

    It hands out that lock's own methods, so that Ctrl-C cannot land between two halves of one.
    """

    def __init__(self, lock: Any) -> None:
        self.lock = lock

    @property
    def __enter__(self) -> Any:
        _on_draw(id(self))
        return self.lock.__enter__

    @property
    def __exit__(self) -> Any:
        return self.lock.__exit__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lock, name)


_SWAPPING = threading.Lock()


def _watch_lock(holder: Any) -> _WatchedLock:
    """Give a generator or a bit generator a watched lock for good."""
    with _SWAPPING:
        fields = ctypes.string_at(id(holder), type(holder).__basicsize__)
        for lock in gc.get_referents(holder):
            offset = fields.find(struct.pack("P", id(lock)))
            if offset >= 0 and type(lock) is _WatchedLock:
                return lock
            if offset >= 0 and type(lock) in LOCK_TYPES:
                # Python cannot write the field. Its old lock is left with one reference too many.
                watched = _WatchedLock(lock)
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(watched))
                ctypes.c_void_p.from_address(id(holder) + offset).value = id(watched)
                return watched
    raise _unwatchable("NumPy")
