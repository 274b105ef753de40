"""Random scripts run on two real ranks, on torch's loader and on ours.

Each pass gives torch's rows, or a result that docs/differences.md lists, or an error. Sound scripts
get no error, and none gets a warning.
"""

import random
from itertools import islice
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import seekloader
from seekloader.ranks import handshake
from tests.support import streams
from tests.support.data import Countdown, Rows
from tests.support.ranks import outcome, run_ranks

SIZE, BATCH = 48, 4
ALL = list(range(SIZE))


class Kind(NamedTuple):
    arguments: object = lambda seed: {}
    drawn: bool = False
    dataset: type = Rows


KINDS = {
    "plain": Kind(),
    "shuffle": Kind(lambda seed: {"shuffle": True}, drawn=True),
    "random": Kind(lambda seed: {"sampler": data.RandomSampler(ALL)}, drawn=True),
    "custom": Kind(lambda seed: {"sampler": Countdown(SIZE)}),
    "distributed": Kind(lambda seed: {"sampler": data.DistributedSampler(ALL, seed=10 * seed)}),
    "stream": Kind(dataset=streams.Plain),
}


class Script(NamedTuple):
    kind: str
    shard: bool | None
    same_seed: bool
    names_epochs: bool
    acts: list
    """Each is what is done, and by which rank if not by both."""

    @property
    def is_split(self):
        return self.shard or self.kind == "distributed"

    @property
    def must_ask(self):
        return self.shard is None and self.kind not in ("plain", "distributed")

    @property
    def is_sound(self):
        """Unless the loop names them, a pass of a split loader on one rank moves its epoch."""
        own = [act for act, rank in self.acts if rank is not None and act != "spare"]
        looks = sum(act == "look" for act, _ in self.acts)
        in_line = self.names_epochs or not own or (own == ["look"] and looks == 1)
        return not self.must_ask and (in_line or not self.is_split)


def random_script(kind, seed):
    choose = random.Random(f"{kind} {seed}")
    shard = choose.choice([None, False] if kind == "distributed" else [None, False, True])
    acts = [("pass", None)] * 3 + [("break", None), ("rebuild", None), ("look", None)]
    acts += [(act, rank) for act in ("look", "spare") for rank in (0, 1)]
    if not shard:  # Torch has no loader that splits by itself, for one rank to run.
        acts += [("pass", 0), ("pass", 1)]
    chosen = [*choose.choices(acts, k=choose.randint(1, 5)), ("pass", None)]
    return Script(kind, shard, choose.random() < 0.5, choose.random() < 0.5, chosen)


def run(script, seed, rank, make):
    """For each act until one fails, what both ranks got."""
    kind, found = KINDS[script.kind], []
    torch.manual_seed(2 * seed + (0 if script.same_seed else rank))

    def build():
        return make(kind.dataset(SIZE), BATCH, **kind.arguments(seed))

    def do(act, number, together):
        if script.names_epochs:
            for named in (loader.sampler, loader):
                if hasattr(named, "set_epoch"):
                    named.set_epoch(number)
        steps = {"pass": None, "break": 4}.get(act, 1)
        handshake.PATIENCE, rows = 20 if together else 0.05, []
        for batch in islice(build() if act == "spare" else loader, steps):
            rows += batch.tolist()
            if together:  # as the gradients' all_reduce would
                dist.barrier()
        return rows

    loader = build()
    for number, (act, who) in enumerate(script.acts):
        if act == "rebuild":
            loader = build()
        takes_part = who in (None, rank) and act != "rebuild"
        rows = outcome(do, act, number, who is None) if takes_part else outcome(list)
        dist.all_gather_object(both := [None, None], rows)
        found.append(both)
        if any(isinstance(rows, Exception) for rows in both):
            break
    return found


def compare(script, theirs, ours):
    """What kinds of result the script has met."""
    kind, met = KINDS[script.kind], set()
    in_line = script.same_seed and all(who is None for _, who in script.acts)
    for (act, who), expected, found in zip(script.acts, theirs, ours, strict=False):
        if errors := [str(rows) for rows in found if isinstance(rows, Exception)]:
            assert not script.is_sound, errors
            assert len(errors) == (2 if who is None else 1)
            assert all(("shard=True" if script.must_ask else "disagree") in e for e in errors)
            return met | {"error"}
        assert not (script.must_ask and act in ("pass", "break"))
        if found == expected:
            met.add("same")
        elif script.is_split:
            assert script.shard or not script.names_epochs
            met.add("split" if script.shard else "epochs")
            if who is None and act in ("pass", "break"):
                assert len({*found[0], *found[1]}) == len(found[0] + found[1])
                assert len(found[0]) == len(found[1]) == (SIZE // 2 if act == "pass" else 4 * BATCH)
        else:
            assert kind.drawn
            met.add("order")
            assert [len(set(rows)) for rows in found] == [*map(len, expected)]
            if who is None and (in_line or not script.same_seed):
                assert (found[0] == found[1]) == script.same_seed
    return met


@pytest.mark.parametrize("kind", KINDS)
def test_random_scripts_give_torchs_rows_or_a_listed_result_or_an_error(kind):
    def check(rank):
        met = set()
        for seed in range(30):
            script = random_script(kind, seed)

            def ours(*arguments, shard=script.shard, **keywords):
                return seekloader.DataLoader(*arguments, shard=shard, **keywords)

            try:
                met |= compare(
                    script, *(run(script, seed, rank, m) for m in (data.DataLoader, ours))
                )
            except Exception as error:
                error.add_note(f"seed {seed}: {script}")
                raise
        return met

    met = run_ranks(2, check, timeout=40)[0]
    assert ("order" in met) == KINDS[kind].drawn
    assert ("epochs" if kind == "distributed" else "split") in met
    assert "error" in met or kind in ("plain", "distributed")
