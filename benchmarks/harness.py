"""Each contender runs in a process of its own, and they take turns."""

import multiprocessing
import statistics
from contextlib import ExitStack, contextmanager


@contextmanager
def apart(measurements, *args):
    """Run the generator `measurements(*args)` in a fresh process. Gives a way to advance it."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, measurements, args))
    process.start()
    theirs.close()

    def advance():
        ours.send(True)
        return ours.recv()

    try:
        yield advance
    finally:
        if process.is_alive():
            ours.send(False)
        process.join(20)
        process.kill()
        ours.close()


def _serve(line, measurements, args):
    running = measurements(*args)
    while line.recv():
        line.send(next(running))
    running.close()


def interleaved(measurements, names, rounds, *args):
    """Each name's results. The first turn of each is for starting up, and is not counted."""
    results = {name: [] for name in names}
    with ExitStack() as stack:
        advance = {name: stack.enter_context(apart(measurements, name, *args)) for name in names}
        for name in names:
            advance[name]()
        for turn in range(rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                results[name].append(advance[name]())
    return results


def medians(results):
    """The median of each name's results, or of each of their columns."""
    return {
        name: tuple(map(statistics.median, zip(*values, strict=True)))
        if isinstance(values[0], tuple)
        else statistics.median(values)
        for name, values in results.items()
    }
