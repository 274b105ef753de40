"""A loader through `accelerator.prepare`, on real ranks."""

import copy
import gc
import pickle
import weakref

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from accelerate.state import GradientState
from accelerate.utils import gather_object, set_seed
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data

import seekloader
from seekloader import DataLoader, Topology
from tests.integrations.hf_support import Scenarios, launch, native_samplers
from tests.support.data import Countdown, Rows, flat, take
from tests.support.states import forged

on_two, on_four, alone = Scenarios(2), Scenarios(4), Scenarios(1)


class Numbers(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(range(self.size))


def accelerator_of(**config):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))


def gathered(accelerator, loader, **arguments):
    steps = [accelerator.gather_for_metrics(batch, **arguments) for batch in loader]
    return [[int(row) for row in step] for step in steps]


@on_two
def test_the_prepared_loader_is_the_one_given():
    accelerator, sampler = accelerator_of(), Countdown(100)
    loader = DataLoader(Rows(100), 4, sampler=sampler, drop_last=True)
    assert accelerator.prepare(loader) is loader
    assert (loader.sampler, loader.batch_size, loader.drop_last) == (sampler, 4, True)
    assert (len(loader), loader.total_batch_size, loader.total_dataset_length) == (12, 8, 100)
    assert seekloader.describe(loader).sampler is sampler
    steps = gathered(accelerator, loader)
    assert steps[0] == list(range(99, 91, -1))
    assert flat(steps) == list(range(99, 3, -1))


@on_two
def test_the_end_is_known_though_a_sampler_overstates_its_length():
    class Overstates(Countdown):
        def __iter__(self):
            yield from range(12)

    accelerator = accelerator_of()
    loader = accelerator.prepare(DataLoader(Rows(40), 2, sampler=Overstates(40)))
    with pytest.warns(seekloader.DataWarning, match="length of 40"):
        assert [loader.end_of_dataloader for _ in loader] == [False, False, True]


@on_two
def test_global_batches_are_those_of_a_plain_loader():
    accelerator = accelerator_of()
    loader = accelerator.prepare(DataLoader(Rows(45), 4, shuffle=True, seed=3))
    plain = DataLoader(Rows(45), 8, shuffle=True, seed=3, topology=Topology(0, 1))
    for _ in range(2):
        assert gathered(accelerator, loader) == take(plain)


@on_two
def test_every_native_sampler_is_split_once():
    for make in native_samplers():
        accelerator = accelerator_of()
        loader = accelerator.prepare(DataLoader(**make(4)))
        plain = DataLoader(**make(8), seed=loader.seed, topology=Topology(0, 1))
        for _ in range(2):
            assert flat(gathered(accelerator, loader)) == flat(take(plain))


@on_four
def test_a_sampler_that_is_split_already_is_not_split_again():
    class Own(data.DistributedSampler):
        pass

    for kind in (data.DistributedSampler, Own):
        accelerator = accelerator_of()
        loader = accelerator.prepare(DataLoader(Rows(1600), 10, sampler=kind(Rows(1600))))
        steps = gathered(accelerator, loader)
        assert len(loader) == len(steps) == 40
        assert sorted(flat(steps)) == list(range(1600))


@on_four
def test_gather_for_metrics_gives_each_row_once_and_in_order():
    for size in (1, 3, 16, 17, 21, 31):
        rows = Rows(size)
        uneven = [list(range(size))[start : start + 3] for start in range(0, size, 3)]
        for arguments in (
            {"batch_size": 4},
            {"batch_size": 4, "sampler": list(range(size))},
            {"batch_size": 4, "sampler": data.DistributedSampler(rows, shuffle=False)},
            {"batch_sampler": data.BatchSampler(data.SequentialSampler(rows), 4, False)},
            {"batch_sampler": uneven},
        ):
            accelerator = accelerator_of()
            loader = accelerator.prepare(DataLoader(rows, **arguments))
            assert flat(gathered(accelerator, loader)) == list(range(size))
            assert flat(gathered(accelerator, loader, use_gather_object=True)) == list(range(size))


@on_two
def test_gather_for_metrics_takes_structures_strings_and_losses():
    for arguments in ({"batch_size": 4}, {"batch_sampler": [[0, 1, 2], [3], [4, 5, 6, 7, 8]]}):
        accelerator = accelerator_of()
        loader = accelerator.prepare(DataLoader(Rows(9), **arguments))
        nested, names, losses = [], [], []
        for batch in loader:
            nested += accelerator.gather_for_metrics({"a": (batch, -batch)})["a"][1].tolist()
            names += accelerator.gather_for_metrics([f"row {row}" for row in batch])
            losses.append(accelerator.gather_for_metrics(torch.tensor(1.0 + dist.get_rank())))
        assert nested == [-row for row in range(9)]
        assert names == [f"row {row}" for row in range(9)]
        assert losses[0].tolist() == [1, 2]


@on_two
def test_a_repeated_loss_counts_each_row_once():
    accelerator = accelerator_of()
    gather = accelerator.gather_for_metrics  # Accelerate's own, as Trainer holds it
    loader = accelerator.prepare(DataLoader(Rows(21), 4))
    assert sum(len(gather(torch.ones(4))) for _ in loader) == 21


@on_two
def test_an_exact_tail_is_gathered_or_refused_on_all_ranks():
    for accelerator, tail in (
        (accelerator_of(), "exact"),
        (accelerator_of(even_batches=False), "pad"),
    ):
        loader = accelerator.prepare(DataLoader(Rows(21), 4, tail=tail))
        assert loader.tail == "exact"
        assert sum(map(len, loader)) == 11 - dist.get_rank()
        assert flat(gathered(accelerator, loader)) == list(range(21))
        loader = accelerator.prepare(DataLoader(Rows(17), 4, tail=tail))
        with pytest.raises(RuntimeError, match='Use tail="pad"'):
            gathered(accelerator, loader)


@on_two
def test_accumulate_syncs_at_the_end_of_each_epoch():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, loader, other = accelerator.prepare(
        torch.nn.Linear(1, 1), DataLoader(Rows(40), 4), DataLoader(Rows(8), 4)
    )
    for _ in range(2):
        syncs = []
        for _ in loader:
            take(other)  # an evaluation, to its end
            next(iter(other))  # and one that is left
            with accelerator.accumulate(model):
                syncs.append(accelerator.sync_gradients)
        assert syncs == [False, True, False, True, True]
        assert not GradientState().in_dataloader


@on_two
def test_split_batches_divides_the_batch():
    accelerator = accelerator_of(split_batches=True)
    loader = accelerator.prepare(DataLoader(Rows(21), 8))
    assert (loader.batch_size, loader.total_batch_size, len(loader)) == (8, 8, 3)
    assert [len(batch) for batch in loader] == [4, 4, 3]
    assert flat(gathered(accelerator, loader)) == list(range(21))
    with pytest.raises(ValueError, match="multiple of 2"):
        accelerator.prepare(DataLoader(Rows(21), 3))


@on_four
def test_the_data_ranks_come_from_the_mesh():
    rank = dist.get_rank()
    for names, shape, expected in (
        (("dp_shard", "tp"), (2, 2), Topology(rank // 2, 2)),
        (("dp_replicate", "cp"), (2, 2), Topology(rank // 2, 2)),
        (("dp_replicate", "dp_shard"), (2, 2), Topology(rank, 4)),
        (("tp",), (4,), Topology(0, 1)),
    ):
        accelerator = accelerator_of()
        # ParallelismConfig refuses CPUs, so the mesh that it would build is put in its place.
        accelerator.state.device_mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        loader = accelerator.prepare(DataLoader(Rows(21), 4))
        assert loader.topology == expected
        assert next(iter(loader)).tolist()[0] == 4 * expected.rank
        assert flat(gathered(accelerator, loader)) == list(range(21))


@on_two
def test_ranks_that_disagree_are_stopped():
    rank = dist.get_rank()
    with pytest.raises(RuntimeError, match="disagree on the loader's seed"):
        take(accelerator_of().prepare(DataLoader(Rows(20), 4, shuffle=True, seed=rank)))
    own = accelerator_of().prepare(DataLoader(Rows(8 + rank), 4, shard=False))
    assert flat(take(own)) == list(range(8 + rank))


@on_two
def test_an_unprepared_loader_is_torchs_or_asks():
    accelerator = accelerator_of()
    with accelerator.main_process_first():
        accelerator.prepare(DataLoader(Rows(8), 2, shuffle=True))
    assert take(DataLoader(Rows(8), 2)) == take(data.DataLoader(Rows(8), 2))
    with pytest.raises(ValueError, match=r"shard=True.*shard=False"):
        take(DataLoader(Rows(8), 2, shuffle=True))


def check_seeds():
    accelerator = accelerator_of()

    def order(loader):
        return tuple(flat(gathered(accelerator, loader)))

    def orders(seed, **how):
        first, second = (DataLoader(Rows(24), 4, shuffle=True) for _ in range(2))
        set_seed(seed, **how)
        first, second = accelerator.prepare(first, second)
        zipped = [(a.tolist(), b.tolist()) for a, b in zip(first, second, strict=True)]
        assert any(a != b for a, b in zipped)
        anew = (accelerator.prepare(DataLoader(Rows(24), 4, shuffle=True)) for _ in range(2))
        return order(first), *map(order, anew)

    found = [orders(seed) for seed in range(5)]
    assert len(set(flat(found))) == 15
    assert all(sorted(rows) == list(range(24)) for rows in flat(found))
    assert orders(3) == found[3]
    # Torch's global generator is the main process's with or without `device_specific`.
    assert [orders(seed, device_specific=True) for seed in range(3)] == found[:3]
    assert len(set(gather_object([tuple(found)]))) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_order_follows_set_seed(ranks):
    launch(ranks, check_seeds)


@on_two
def test_a_step_that_trained_counts_and_a_look_does_not():
    accelerator = accelerator_of()
    first, second, other = accelerator.prepare(*(DataLoader(Rows(24), 2) for _ in range(3)))
    next(iter(first))
    if accelerator.is_main_process:
        next(kept := iter(other))
    for _ in zip(first, second, strict=True):
        accelerator.backward(torch.ones((), requires_grad=True))
        break
    kept = None  # noqa: F841
    assert [each.state_dict()["position"] for each in (first, second, other)] == [4, 4, 0]
    assert [each.epoch for each in (first, second, other)] == [1, 1, 0]


@alone
def test_a_model_goes_with_its_loader_and_accelerator_though_no_garbage_is_collected(tmp_path):
    Accelerator(cpu=True).prepare(DataLoader(Rows(8)))  # Imports leave cycles of frames behind.
    gc.disable()
    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(Rows(8), 2))
    for batch in accelerator.skip_first_batches(loader, 1):
        accelerator.backward(model(accelerator.gather_for_metrics(batch)[:, None].float()).sum())
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    alive = weakref.ref(model)
    del model, loader, accelerator
    assert alive() is None


@on_two
def test_a_peek_on_one_rank_harms_nothing():
    accelerator = accelerator_of()
    loader = accelerator.prepare(DataLoader(Rows(21), 4))
    if accelerator.is_main_process:
        next(iter(loader))
    assert flat(gathered(accelerator, loader)) == list(range(21))


@on_two
def test_samples_that_are_whole_batches_are_gathered_whole():
    accelerator = accelerator_of()
    loader = accelerator.prepare(DataLoader(list(torch.arange(10).view(5, 2)), batch_size=None))
    assert loader.device == accelerator.device
    assert flat(accelerator.gather_for_metrics(batch).tolist() for batch in loader) == [*range(10)]
    assert flat(accelerator.gather_for_metrics(batch.tolist()) for batch in loader) == [*range(10)]


@on_two
def test_skip_first_batches_leaves_out_an_epochs_first_batches():
    accelerator = accelerator_of()
    for make in (
        lambda: {"dataset": Rows(21), "batch_size": 2, "shuffle": True},
        lambda: {"dataset": Rows(21), "batch_size": 2, "sampler": Countdown(21)},
        lambda: {"dataset": Rows(9), "batch_sampler": [[0], [1, 2], [3], [4, 5, 6], [7], [8]]},
        lambda: {"dataset": Rows(4), "batch_sampler": [[0], [1, 2], [3]], "shard": False},
        lambda: {"dataset": Numbers(21), "batch_size": 2},
    ):
        loader = DataLoader(**make(), seed=0)
        with pytest.raises(RuntimeError, match=r"Call accelerator.prepare\(loader\)"):
            prepare_data_loader(loader)
        accelerator.prepare(loader)
        whole = [gathered(accelerator, loader) for _ in range(2)]
        for skip, count in ((skip_first_batches, 2), (accelerator.skip_first_batches, 1)):
            loader = accelerator.prepare(DataLoader(**make(), seed=0))
            rest = skip(loader, count)
            assert (len(rest), rest.dataset) == (len(loader) - count, loader.dataset)
            assert gathered(accelerator, rest) == whole[0][count:]
            assert gathered(accelerator, loader) == whole[1]
        assert take(skip_first_batches(loader, 99)) == []
    assert accelerate.data_loader.SkipDataLoader.__name__ == "SkipDataLoader"

    unprepared = skip_first_batches(DataLoader(Rows(8), 2), 1)
    assert take(unprepared) == take(skip_first_batches(data.DataLoader(Rows(8), 2), 1))
    assert take(skip_first_batches(unprepared, 2)) == [[6, 7]]
    with pytest.raises(RuntimeError, match="Prepare the loader first"):
        accelerator.prepare(unprepared)


@on_two
def test_a_native_sampler_in_torchs_loader_is_not_split_twice():
    accelerator = accelerator_of()
    for workers in (0, 1):
        sampler = seekloader.SequentialSampler(Rows(96))
        loader = data.DataLoader(Rows(96), 4, sampler=sampler, num_workers=workers)
        with pytest.raises(RuntimeError, match=r"Use seekloader.DataLoader"):
            take(accelerator.prepare(loader))
    if accelerator.is_main_process:  # It alone reads.
        with pytest.raises(RuntimeError, match=r"Use seekloader.DataLoader"):
            take(accelerator_of(dispatch_batches=True).prepare(loader))
    whole = seekloader.SequentialSampler(Rows(96), topology=Topology(0, 1))
    loader = accelerator.prepare(data.DataLoader(Rows(96), 4, sampler=whole))
    assert flat(gathered(accelerator, loader)) == list(range(96))


@on_two
def test_torchs_own_loader_is_left_to_accelerate():
    def run(accelerator):
        torch.manual_seed(0)
        loader = accelerator.prepare(data.DataLoader(Rows(21), 4, shuffle=True))
        return type(loader), gathered(accelerator, loader), torch.rand(()).item()

    stock = accelerator_of()
    before = run(stock)
    assert "gather_for_metrics" not in vars(stock)
    assert not stock._save_model_state_pre_hook
    take(stock.prepare(DataLoader(Rows(21), 4)))
    assert run(stock) == before


@alone
def test_a_native_sampler_in_accelerates_loader_keeps_its_epoch_and_place():
    def build():
        sampler = seekloader.RandomSampler(Rows(12))
        return sampler, accelerator_of().prepare(data.DataLoader(Rows(12), 4, sampler=sampler))

    sampler, loader = build()
    take(loader)
    state = sampler.state_dict()
    expected = [take(loader), take(loader)]
    sampler, loader = build()
    sampler.load_state_dict(state)
    assert [take(loader), take(loader)] == expected
    next(batches := iter(loader))
    with pytest.raises(RuntimeError, match="ahead"):
        sampler.state_dict()
    del batches
    loader.set_epoch(1)
    assert take(skip_first_batches(loader, 1)) == expected[0][1:]
    sampler.load_state_dict(forged(state, position=4, history=[]))
    with pytest.raises(RuntimeError, match="skip samples twice"):
        take(skip_first_batches(loader, 1))


@alone
def test_batches_go_to_the_device():
    class OnMeta(Accelerator):
        device = torch.device("meta")

    def device(loader):
        return next(iter(loader)).device.type

    accelerator = OnMeta(cpu=True)
    assert device(accelerator.prepare(DataLoader(Rows(4)))) == "meta"
    assert device(accelerator.prepare_data_loader(DataLoader(Rows(4)))) == "meta"
    assert device(accelerator.prepare(DataLoader(Rows(4)), device_placement=[False])) == "cpu"
    assert device(OnMeta(cpu=True, device_placement=False).prepare(DataLoader(Rows(4)))) == "cpu"
    assert device(DataLoader(Rows(4))) == "cpu"


@alone
def test_data_seed_is_the_default_seed():
    accelerator = accelerator_of(data_seed=7)
    assert accelerator.prepare(DataLoader(Rows(8), shuffle=True)).seed == 7
    assert accelerator.prepare(DataLoader(Rows(8), shuffle=True, seed=1)).seed == 1


@alone
def test_a_prepared_loader_and_its_accelerator_can_be_copied():
    accelerator = accelerator_of()
    loader = accelerator.prepare(DataLoader(Rows(8), 4))
    assert take(copy.deepcopy(loader)) == take(pickle.loads(pickle.dumps(loader))) == take(loader)
    for other in (pickle.loads(pickle.dumps(accelerator)), copy.deepcopy(accelerator)):
        assert other.gather_for_metrics([1]) == [1]


@alone
def test_a_pass_goes_on_after_an_error():
    class Flaky(Rows):
        failed = False

        def __getitem__(self, index):
            if index == 5 and not self.failed:
                self.failed = True
                raise OSError("not now")
            return index

    batches = iter(accelerator_of().prepare(DataLoader(Flaky(12), 4)))
    next(batches)
    with pytest.raises(Exception, match="not now"):
        next(batches)
    assert next(batches).tolist() == [8, 9, 10, 11]  # as with torch's iterator
    assert GradientState().end_of_dataloader


@alone
def test_a_version_without_a_seam_is_refused():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(GradientState, "_add_dataloader")
        with pytest.raises(RuntimeError, match=r"has no _add_dataloader.*Install accelerate"):
            accelerator_of().prepare(DataLoader(Rows(4)))

    class Rebuilding(Accelerator):  # one that knows nothing of `_is_accelerate_prepared`
        def prepare_data_loader(self, loader, **_):
            return prepare_data_loader(loader)

    class Unasking(Accelerator):
        def prepare_data_loader(self, loader, **_):
            self._dataloaders.append(loader)
            return loader

    with pytest.raises(RuntimeError, match="not supported"):
        Rebuilding(cpu=True).prepare(DataLoader(Rows(4)))
    with pytest.raises(RuntimeError, match="did not ask the loader"):
        Unasking(cpu=True).prepare(DataLoader(Rows(4)))
