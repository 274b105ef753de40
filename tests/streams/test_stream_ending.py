"""How ranks with streams of their own end an epoch."""

import time
import warnings
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from seekloader import DataWarning, Driver, Topology
from seekloader.ranks.store import SharedKeys
from seekloader.streams import ending
from tests.support import streams
from tests.support.data import flat, take
from tests.support.ranks import run_ranks
from tests.support.streams import check_resumes, own_part, rows_of, run

RULES = {"equal": {}, "longest": {"tail": "pad"}, "shortest": {"drop_last": True}}
LENGTHS = [(12, 16), (16, 12), (13, 30), (8, 8), (3, 9), (4, 4), (22, 24)]


def on_ranks(world_size, function, *arguments, **keywords):
    def strictly(rank):
        warnings.simplefilter("error", DataWarning)
        ending.GRACE = ending.PATIENCE = 20
        return function(rank, *arguments)

    return run_ranks(world_size, strictly, timeout=50, **keywords)


def steps_of(lengths, rule):
    return min(lengths) // 4 if rule == "shortest" else -(-max(lengths) // 4)


def in_step(batches, every=1):
    """How many steps it takes, with a collective after `every` batches."""
    count = 0
    for count, _ in enumerate(batches, 1):
        if count % every == 0:
            dist.barrier()
    return count


def _end_together(rank):
    model, found = DistributedDataParallel(torch.nn.Linear(1, 1)), {}
    for lengths in LENGTHS:
        for rule, arguments in RULES.items():
            if rule == "equal" and len({-(-length // 4) for length in lengths}) > 1:
                continue
            loader = own_part(streams.Continues, lengths, rank, **arguments)
            for epoch in range(2):
                steps = found[lengths, rule, epoch] = []
                for batch in loader:
                    model(batch.float()[:, None]).sum().backward()
                    steps.append((loader.gather(batch).tolist(), loader.epoch - epoch))
                    batch.zero_()
            loader.verify()
    return found


def test_ranks_end_together_under_ddp():
    first, second = on_ranks(2, _end_together)
    assert first == second
    for (lengths, rule, _), steps in first.items():
        count = steps_of(lengths, rule)
        assert [rolled for _, rolled in steps] == [step == count - 1 for step in range(count)]
        kept = [count * 4] * 2 if rule == "shortest" else lengths
        expected = [100 * rank + row for rank in range(2) for row in range(kept[rank])]
        assert sorted(flat(rows for rows, _ in steps)) == expected


def _unequal(rank):
    for lengths in ((100, 40), (8, 4), (9, 0)):
        loader, rows = own_part(streams.Continues, lengths, rank), []
        short = steps_of([lengths[1]], "equal")
        state = loader.state_dict()
        error = pytest.raises(RuntimeError, match=r'rank 1 has run out.*tail="pad".*tail="exact"')
        with error if rank else nullcontext():
            for step, batch in enumerate(loader, 1):
                rows += batch.tolist()
                state = loader.state_dict() if step == short else state
        assert rows == list(range(100 * rank, 100 * rank + lengths[rank]))
        if rank and short:
            assert loader.state_dict() == state
        dist.barrier()
        for tail in ("pad", "exact") if short else ():
            resumed = own_part(streams.Continues, lengths, rank, tail=tail)
            resumed.load_state_dict(state)
            rest = run(resumed, 1)
            assert rows_of(rest, 0) == rows[4 * short :]
            assert len(rest) == (0 if rank and tail == "exact" else lengths[0] // 4 - short)
    sized = own_part(streams.Sized, (9, 12), rank)
    assert len(sized) == len(take(sized)) == 3
    with pytest.raises(TypeError, match='tail="exact"'):
        len(own_part(streams.Sized, (8, 9), rank, tail="pad"))


def test_the_first_rank_to_run_out_raises_and_its_checkpoint_resumes_with_either_tail():
    on_ranks(2, _unequal)


def _resume_everywhere(rank):
    for rule, arguments in RULES.items():
        lengths = (9, 12) if rule == "equal" else (9, 18)
        for stream in (streams.Noisy, streams.Restarts):
            check_resumes(lambda: own_part(stream, lengths, rank, **arguments), 2, range)  # noqa: B023
    return check_resumes(
        lambda: own_part(streams.Continues, (10, 25), rank, num_workers=2, tail="pad"),
        2,
        lambda n: [1, 4, 8],
    )


def test_resume_at_every_step_padding_included():
    short, long = on_ranks(2, _resume_everywhere)
    assert [step[4] for step in short[:7]] == [0, 0, 0, 0, 1, 1, 1]
    assert sorted(rows_of(short, 1) + rows_of(long, 1)) == [*range(10), *range(100, 125)]


def _long_padding(rank):
    def make(**arguments):
        return own_part(streams.Continues, (120, 24), rank, **arguments)

    Driver(adopted := make()).bind(pad_streams=True)
    with pytest.warns(DataWarning, match="ran out") if rank else nullcontext():
        found = [run(adopted, 1)]
    for workers in (0, 2):
        arguments = {"tail": "pad", "num_workers": workers}
        found.append(check_resumes(lambda: make(**arguments), 1, lambda steps: [6, 15]))  # noqa: B023
    return found


def test_a_short_stream_is_padded_with_all_its_rows_in_turn():
    for short in on_ranks(2, _long_padding)[1]:
        assert Counter(flat(step[0] for step in short)) == dict.fromkeys(range(100, 124), 5)
        assert [step[4] for step in short] == [0] * 6 + [4] * 24


def _pairs(rank):
    found = []
    for rule, arguments in RULES.items():
        lengths = (21, 22) if rule == "equal" else (17, 42)
        topology = Topology(rank // 2, 2)
        loader = own_part(streams.Noisy, lengths, rank // 2, topology=topology, seed=0, **arguments)
        time.sleep(0.2 * (rank == 1))
        found.append(run(loader, 2))
    return found


def test_pairs_that_share_a_data_rank():
    found = on_ranks(4, _pairs)
    assert found[0] == found[1] != found[2] == found[3]
    assert [[len(seen) for seen in rank] for rank in found] == [[12, 22, 8]] * 4


def _only_some_ranks(rank):
    for rule, arguments in RULES.items():
        lengths = (20, 20) if rule == "equal" else (20, 30)

        def make(lengths=lengths):
            return own_part(streams.Plain, lengths, rank, **arguments)  # noqa: B023

        def alone(act):
            ending.GRACE = ending.PATIENCE = 0.05
            if rank == 0:
                act()
            dist.barrier()
            ending.GRACE = ending.PATIENCE = 20

        loader, held, steps = make(), iter(make()), steps_of(lengths, rule)
        alone(lambda: [next(iter(make())), next(iter(make((3, 3))), 0), next(iter(loader))])  # noqa: B023
        alone(lambda: next(held))  # noqa: B023
        assert in_step(loader) == steps
        for size in () if rule == "longest" else (4, 9, 1100):

            def run_alone(size=size):
                theirs = data.DataLoader(streams.Plain(size), 4, **arguments)  # noqa: B023
                assert take(make((size, 0))) == take(theirs)

            alone(run_alone)
            assert in_step(make()) == steps
        if rule == "shortest":
            alone(lambda: take(loader, 3))  # noqa: B023
            assert in_step(loader) == steps
        if rule == "equal":
            with pytest.raises(RuntimeError, match="has run out") if rank else nullcontext():
                take(make((20, 12)))
            dist.barrier()
        assert in_step(zip(make((60, 60)), make(), strict=False)) == steps
        loader = make()
        loader.skip(16)
        assert take(loader)[0][0] % 100 == 8
        assert len(take(loader, 3)) == 3
        dist.barrier()
        assert in_step(loader) == steps


def test_looks_and_passes_on_one_rank_leave_later_passes_in_line():
    on_ranks(2, _only_some_ranks)


def _late(rank):
    def come_late(lengths, **arguments):
        batches = iter(own_part(streams.Plain, lengths, rank, **arguments))
        ahead = [] if rank else [next(batches) for _ in range(4)]
        dist.barrier()  # Rank 0 has stopped waiting.
        return ahead, batches

    for rule, arguments in RULES.items():
        ending.GRACE = ending.PATIENCE = 20 if rank else 0.05
        lengths = (32, 32) if rule == "equal" else (48, 32)
        ahead, batches = come_late(lengths, **arguments)
        ahead = ahead or [next(batches) for _ in range(4)]
        dist.barrier()  # as under gradient accumulation
        ending.PATIENCE = 20
        assert 4 + in_step(batches, every=4) == steps_of(lengths, rule)
    ending.PATIENCE = 20 if rank else 0.05
    _, batches = come_late((48, 12), drop_last=True)
    if rank:
        with pytest.raises(RuntimeError, match="has come so late"):
            list(batches)
    dist.barrier()


def test_a_late_rank_ends_with_the_others_or_raises():
    on_ranks(2, _late)


def _one_leaves(rank):
    return len(take(own_part(streams.Plain, (40, 40), rank, drop_last=True), (4, None)[rank]))


def test_nobody_waits_for_a_rank_that_has_left_the_pass():
    assert on_ranks(2, _one_leaves) == [4, 10]


def _costs(rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=40))
    store, adds, add = dist.distributed_c10d._get_default_store(), [], SharedKeys.add
    SharedKeys.add = lambda *arguments: adds.append(1) or add(*arguments)
    for rule, arguments in RULES.items():
        dist.barrier()
        keys, counts = store.num_keys(), []
        lengths = (400,) * 3 if rule == "equal" else (400, 200, 420)
        for step, _ in enumerate(own_part(streams.Plain, lengths, rank, **arguments)):
            counts.append(len(adds))
            dist.barrier()
            time.sleep(0.1 * (rank != 1 and step in (20, 30, 70, 80)))
        dist.barrier()
        assert store.num_keys() - keys <= 12
        steady = [counts[n + 1] - counts[n] for n in range(3, len(counts) - 2) if n % 50 < 48]
        # A rank's first wait also asks whether all have come.
        assert sorted(steady)[-2] <= 3, (rule, steady)
    steps = 0
    for _ in own_part(streams.Plain, (12, 30, 30), rank, drop_last=True):
        time.sleep(0.05 * rank)
        steps += 1
    dist.destroy_process_group()
    return steps


def test_a_step_costs_the_same_however_late_a_peer_is_and_the_stores_host_stays_to_the_end():
    assert on_ranks(3, _costs, group=False) == [3] * 3


def _empty(rank):
    for arguments in RULES.values():
        assert take(own_part(streams.Plain, (0, 0), rank, **arguments)) == []
    with pytest.raises(RuntimeError, match="rank 0 has no batch at all"):
        take(own_part(streams.Plain, (0, 9), rank, tail="pad"))


def test_an_empty_stream_cannot_be_padded():
    on_ranks(2, _empty)


def test_ranks_with_no_process_group_end_apart():
    def steps(**arguments):
        return len(take(own_part(streams.Plain, (8, 12), 0, topology=Topology(0, 2), **arguments)))

    with warnings.catch_warnings(action="error"):
        assert steps() == 2
    with pytest.warns(DataWarning, match="no process group"):
        assert steps(tail="pad") == 2
