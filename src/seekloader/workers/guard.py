"""Stopping a concurrent read before it draws a random number that others could draw.

Reads overlap each other, `transform` and the training step, so which of them got which number from
a shared generator would depend on timing. Comparing a generator's states cannot tell a read's draw
from the loop's dropout. So each draw is intercepted in the thread that makes it, before it is made:

- `random`'s by a profile function, which sees the calls of built-in methods in its own thread;
- torch's by a dispatch mode, which is also a thread's own;
- NumPy's by the lock that a generator takes for each draw, since nothing sees Cython's calls.

A generator that a read makes for itself is not watched, nor is a thread that a read starts.

The profile function also sees two threads seek in one file, after which both would read there.
"""

import ctypes
import struct
import sys
import threading
from contextvars import ContextVar
from functools import cache
from queue import SimpleQueue
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seekloader.errors import show
from seekloader.objects.generators import find_generators, global_generators, spawner_of
from seekloader.workers.options import Options

_MOVES_A_GENERATOR = {"random", "getrandbits", "seed", "setstate", "manual_seed", "set_state"}
_HANDS_OVER = {"__exit__", "release", "put"}
_WATCHED_CALLS = frozenset({"seek", *_MOVES_A_GENERATOR, *_HANDS_OVER})
_TURNS_DRAWS_OFF = ("train", "training", "dropout", "dropout_p")  # an operator's, when it is zero

_READ: "ContextVar[tuple[ReadGuard, Any] | None]" = ContextVar("seekloader_read", default=None)
"""The guard and the argument of the read that this thread or task is in."""


class Stop(BaseException):
    """Carries an error that is no row's fault past the handlers that retry or replace a row."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Thread(threading.local):
    has_mode = False

    def __init__(self) -> None:
        self.files: list[Any] = []
        """Those in which it has sought, since it last let go of a lock."""


_THREAD = _Thread()
_SEEKERS: dict[int, list[Any]] = {}
"""By a file's id, the `files` of the thread that relies on its position."""


class ReadGuard:
    """Watches the reads of one `ReadPool`. Once one has been stopped, `check` always raises."""

    def __init__(self, options: Options) -> None:
        self._dataset, self._users = options.dataset, (options.collate_fn, options.transform)
        self._concurrency = options.concurrency
        self._names: dict[int, str] = {}  # by each key under which a generator shows in a draw
        self._generators: dict[int, Any] = {}
        self._spawners: list[tuple[np.random.SeedSequence, int, Any]] = []
        self._error: RuntimeError | None = None
        self.search()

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
        return len(self._generators) > known

    def enter(self, argument: Any) -> None:
        """From now on, this thread or task is in the read of `argument`."""
        _READ.set((self, argument))
        watch_this_thread()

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
        self._stop(
            RuntimeError(
                f"The read of {show(argument)} seeks in {show(getattr(file, 'name', file))} while "
                f"another read is using that file. With concurrency={self._concurrency} they would "
                "get each other's bytes. Read with os.pread(), hold a threading.Lock from the seek "
                "to the read, or use num_workers in place of concurrency."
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
        key = id(generator)
        if isinstance(generator, torch.Generator):
            self._names[generator._cdata] = name  # type: ignore[attr-defined]
        elif isinstance(generator, np.random.RandomState | np.random.Generator):
            key = id(_watch_lock(generator, generator._bit_generator))  # type: ignore[union-attr]
        elif isinstance(generator, np.random.BitGenerator):
            key = id(_watch_lock(generator, generator))
        self._names[key] = name


def watch_this_thread() -> None:
    """Have its calls checked whenever its context is that of a read."""
    if sys.getprofile() is not _on_call:  # Python removes a profile function that has raised.
        sys.setprofile(_on_call)
    if not _THREAD.has_mode:
        _THREAD.has_mode = True
        # `with mode` also sets a flag for all threads, which stops torch.compile in the loop.
        torch._C._push_on_torch_dispatch_stack(_TorchDraws())  # type: ignore[no-untyped-call]


def release_files() -> None:
    """This thread no longer relies on the position of any file."""
    files = _THREAD.files
    while files:
        _SEEKERS.pop(id(files[-1]), None)
        files.pop()


def _on_draw(key: int) -> None:
    if (read := _READ.get()) is not None:
        read[0].refuse_draw(key, read[1])


def _on_call(frame: Any, event: str, function: Any) -> None:
    if event == "c_call" and function.__name__ in _WATCHED_CALLS:
        name, owner = function.__name__, function.__self__
        if name in _MOVES_A_GENERATOR:
            _on_draw(id(owner))
        elif name == "seek":
            _on_seek(owner)
        elif hasattr(type(owner), "acquire") or type(owner) is SimpleQueue:
            release_files()


def _on_seek(file: Any) -> None:
    if (read := _READ.get()) is not None and _SEEKERS.get(id(file)) is not _THREAD.files:
        if _SEEKERS.setdefault(id(file), _THREAD.files) is not _THREAD.files:
            read[0].refuse_seek(file, read[1])
        _THREAD.files.append(file)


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


def _watch_lock(generator: Any, bits: Any) -> _WatchedLock:
    """Give a generator and its bit generator, which share a lock, a watched one for good."""
    with _SWAPPING:
        watched = bits.lock if type(bits.lock) is _WatchedLock else _WatchedLock(bits.lock)
        for holder in (generator, bits):
            fields = ctypes.string_at(id(holder), type(holder).__basicsize__)
            if struct.pack("P", id(watched)) in fields:
                continue
            if (offset := fields.find(struct.pack("P", id(watched.lock)))) < 0:
                raise RuntimeError(
                    f"With this version of NumPy, draws from a {type(generator).__name__} in "
                    "concurrent reads cannot be noticed. Pass rng=None, or leave concurrency out."
                )
            # The field is read-only in Python. Its old lock is left with one reference too many.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(watched))
            ctypes.c_void_p.from_address(id(holder) + offset).value = id(watched)
    return watched
