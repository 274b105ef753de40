"""One real rank of a job over a sharded stream, with a store that answers for all the others."""

import json
import sys
import time
from collections import Counter
from functools import wraps

import numpy as np
import torch.distributed as dist

from seekloader.ranks.store import SharedKeys
from seekloader.sharded import cursor, lengths, pass_store
from seekloader.sharded.milestones import ENDS_BEFORE


def request(method):
    @wraps(method)
    def counted(self, *arguments):
        started, trace = time.perf_counter(), sys.gettrace()
        sys.settrace(None)  # What the others do is no cost of the real rank.
        answer = method(self, *arguments)
        answers = answer if isinstance(answer, list) else [answer]
        names = arguments[0] if isinstance(arguments[0], list) else arguments
        self.costs["requests"] += 1
        self.costs["bytes"] += sum(len(str(part)) for part in (*names, *answers))
        self.seconds += time.perf_counter() - started
        sys.settrace(trace)
        return answer

    return counted


class OtherRanks(SharedKeys):
    """They are at the step that the real rank has planned, and have read `ahead` in each lane.

    Args:
        sizes: The lanes' lengths.
    """

    def __init__(self, ranks, sizes, ahead, monkeypatch):
        super().__init__(dist.HashStore(), "job", ranks, 1)
        self.costs, self.seconds = Counter(), 0.0
        self._sizes, self._ahead, self._values = np.array(sizes), ahead, {}
        self._sure = min(sizes)
        self._log, self._is_logged = [], np.zeros(len(sizes), bool)
        self._real = self._lanes_of = self._seen = None
        self._front = self._even = None
        reach = lengths.LaneLengths.reach

        def noted(real, front):
            self._real, self._front = real, front
            return reach(real, front)

        monkeypatch.setattr(lengths.LaneLengths, "reach", noted)
        for module in (cursor, pass_store):
            monkeypatch.setattr(module, "shared_keys", lambda _: self)

    @property
    def store(self):
        return self

    def under(self, name):
        return self

    def _counts(self, total=None):
        """From a front of its own, so that the real rank is spared no counting."""
        if not self._front.is_even:
            return self._front.counts()
        self._even = self._even or self._real._dealer.start(True)
        total = total or self._front.total
        if self._seen is None or self._seen[0] != total:
            self._seen = total, self._even.at(total).counts()
        return self._seen[1]

    def _value(self, key):
        if key.startswith("ends/"):
            return self._log[int(key[5:])]
        if not key.isdigit():
            return self._values.get(key)
        if self._lanes_of is None:
            self._lanes_of = {}
            for lane in range(len(self._sizes)):
                self._lanes_of.setdefault(self._real._dealer.reporter(lane), []).append(lane)
        lanes, front = self._lanes_of[int(key)], self._front
        taken, sizes = self._counts()[lanes].tolist(), self._sizes[lanes].tolist()
        rows = [
            [lane, min(count + self._ahead, size), count + self._ahead >= size]
            for lane, count, size in zip(lanes, taken, sizes, strict=True)
        ]
        return json.dumps(["training", False, rows, front.total, taken * front.is_even])

    @request
    def add(self, key, amount):
        others, name = self._real._dealer.reporters - 1, key.split("/")
        if key == "ends":
            if not amount:
                ended = self._sizes < self._real._targets._open[0].counts
                for lane in np.flatnonzero(ended & ~self._is_logged).tolist():
                    self._log.append(json.dumps([lane, int(self._sizes[lane])]))
                self._is_logged |= ended
            self._log += [None] * amount
            return len(self._log)
        self._values[key] = count = self._values.get(key, 0) + amount
        if amount or len(name) != 2:
            return count
        if name[0] == "targets" or (turn := int(name[1].split()[-1])) <= self._sure * others:
            return count + others
        return count + others if (self._counts(turn) <= self._sizes).all() else ENDS_BEFORE

    @request
    def set(self, key, value):
        if key.startswith("ends/"):
            self._log[int(key[5:])] = value
        self._values[key] = value

    @request
    def compare_set(self, key, expected, value):
        if self._values.get(key, "") == expected:
            self._values[key] = value
        return self._values.get(key, expected).encode()

    @request
    def check(self, keys):
        return all(key.isdigit() or self._value(key) is not None for key in keys)

    @request
    def get(self, key):
        return self._value(key).encode()

    @request
    def multi_get(self, keys):
        return [self._value(key).encode() for key in keys]
