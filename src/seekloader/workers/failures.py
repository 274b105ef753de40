"""Errors in the user's code: saying where they arose, and carrying them out of a worker."""

import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info


def explain(error: Exception, where: str) -> Exception:
    """Add `where` to the message, or as a note if the type makes its own message."""
    if isinstance(error, StopIteration):  # It would end the loop as if the epoch were over.
        cause, error = error, RuntimeError("StopIteration was raised")
        error.__cause__ = cause
    with suppress(AttributeError):  # It may be frozen.
        _amend(error, where)
    return error


def _amend(error: Exception, where: str) -> None:
    args, show = error.args, type(error).__str__
    if any(where in str(text) for text in (*args, *getattr(error, "__notes__", ()))):
        return
    if isinstance(error, OSError) and show is OSError.__str__ and error.strerror:
        error.strerror = f"{error.strerror} ({where})"
        error.args = (error.errno, error.strerror, *args[2:])
    elif show in (Exception.__str__, OSError.__str__) and [*map(type, args)] in ([], [str]):
        error.args = (f"{args[0]} ({where})" if args else where,)
    else:
        error.add_note(f"({where})")


class WorkerTraceback(Exception):
    """The cause of an error from a worker. Its message is the traceback there."""


class WorkerLost(RuntimeError):
    """One piece of work has cost so many workers that it is given up."""

    def __init__(self, message: str, worker: int = 0) -> None:
        super().__init__(message)
        self.worker = worker


class Portable:
    """Pickles as `error`, with its type and traceback, even if `error` cannot be pickled."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error, info = self._error, get_worker_info()
        trace = f"in worker {info and info.id}\n{''.join(traceback.format_exception(error))}"
        pickled = _try_pickle(error)
        with suppress(Exception):
            # Unpickling calls the constructor with `args`, which many classes do not expect.
            if pickled is not None and str(pickle.loads(pickled)) == str(error):
                return _unpickled, (pickled, trace)
        names = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
        args = tuple(arg if _try_pickle(arg) else repr(arg) for arg in error.args)
        state = {name: value for name, value in vars(error).items() if _try_pickle(value)}
        return _rebuilt, (names, args, state, trace)


class Failure(NamedTuple):
    """A reader's note that its work raised. Unlike a timeout, that is the batch's own fault."""

    error: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure, (Portable(self.error),)


def _try_pickle(value: Any) -> bytes | None:
    try:
        pickle.loads(pickled := pickle.dumps(value))
    except Exception:
        return None
    return pickled


def _unpickled(pickled: bytes, trace: str) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(pickled)
    except Exception:  # Its class can be imported in the worker only.
        error = RuntimeError(trace)
    error.__cause__ = WorkerTraceback(trace)
    return error


def _rebuilt(
    names: list[tuple[str, str]], args: tuple[Any, ...], state: dict[str, Any], trace: str
) -> BaseException:
    """Make an error of the nearest class that exists here, without calling its constructor."""
    known, kinds = {}, [BaseException]
    while kinds:
        kind = kinds.pop()
        known[kind.__module__, kind.__qualname__] = kind
        kinds += type.__subclasses__(kind)
    error: BaseException = RuntimeError(trace)
    for name in names:
        with suppress(Exception):
            candidate = known[name].__new__(known[name], *args)
            candidate.args = args
            vars(candidate).update(state)
            str(candidate)
            error = candidate
            break
    error.__cause__ = WorkerTraceback(trace)
    return error


def over_budget(error: Exception, max_errors: int) -> Exception:
    return explain(
        error,
        f"this epoch has used up max_errors={max_errors} on this rank: repair the data, or raise "
        "loader.max_errors and iterate anew",
    )
