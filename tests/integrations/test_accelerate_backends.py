"""Backends that need a GPU or a cluster: Accelerate's own code, with stand-ins beneath it."""

import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from accelerate.utils import megatron_lm
from torch.utils import data

from seekloader import DataLoader, SequentialSampler, Topology
from tests.integrations.hf_support import Reshuffling, Scenarios
from tests.support.data import Countdown, Rows, flat, take

on_two, on_four, alone = Scenarios(2), Scenarios(4), Scenarios(1)


@on_four
def test_deepspeeds_tensor_parallel_peers_share_rows_before_their_mesh_exists():
    accelerator = Accelerator(cpu=True)
    plugin = SimpleNamespace(deepspeed_config={"tensor_parallel": {"autotp_size": 2}})
    with mock.patch.object(AcceleratorState, "deepspeed_plugin", plugin):
        loader = accelerator.prepare_data_loader(DataLoader(Rows(8), 2))
    assert loader.topology == Topology(dist.get_rank() // 2, 2)
    assert flat(take(loader)) == [[0, 1, 4, 5], [2, 3, 6, 7]][dist.get_rank() // 2]


@on_two
def test_megatron_is_refused_before_it_splits_over_tensor_parallel_peers():
    accelerator = Accelerator(cpu=True)
    accelerator.state.distributed_type = DistributedType.MEGATRON_LM
    settings = SimpleNamespace(megatron_dataset_flag=False, micro_batch_size=2, num_micro_batches=1)
    megatron_lm.get_args = lambda: settings
    megatron_lm.mpu = SimpleNamespace(
        get_data_parallel_world_size=lambda: 1, get_data_parallel_rank=lambda: 0
    )
    for loader in (
        DataLoader(Rows(8), 2),
        DataLoader(Rows(8), 2, sampler=Countdown(8)),
        data.DataLoader(Rows(8), 2, sampler=SequentialSampler(Rows(8))),
    ):
        with pytest.raises(RuntimeError, match="Under Megatron-LM"):
            take(megatron_lm.prepare_data_loader(accelerator, loader))
    stock = megatron_lm.prepare_data_loader(accelerator, data.DataLoader(Rows(8), 2))
    assert flat(take(stock)) == list(range(8))

    with pytest.raises(ValueError, match="Only Megatron-LM knows its data ranks"):
        accelerator.prepare_data_loader(DataLoader(Rows(8), 2))
    told = accelerator.prepare_data_loader(DataLoader(Rows(8), 2, topology=Topology(0, 1)))
    assert flat(take(told)) == list(range(8))


@alone
def test_ulysses_and_xla_are_refused():
    accelerator = Accelerator(cpu=True)
    accelerator.state.parallelism_config = SimpleNamespace(sp_size=2)
    with pytest.raises(RuntimeError, match="several steps of one fetch"):
        accelerator.prepare_data_loader(DataLoader(Rows(8)))
    accelerator.state.parallelism_config = None
    accelerator.state.distributed_type = DistributedType.XLA
    with pytest.raises(RuntimeError, match=r"MpDeviceLoader.*torch_xla\.sync"):
        accelerator.prepare_data_loader(DataLoader(Rows(8)))


@alone
def test_a_prepared_loader_has_the_gradient_state():
    loader = DataLoader(Rows(4), 2)
    assert not hasattr(loader, "gradient_state")
    Accelerator(cpu=True).prepare(loader)
    assert [loader.gradient_state.end_of_dataloader for _ in loader] == [False, True]
    assert pickle.loads(pickle.dumps(loader)).gradient_state.num_steps == 1


@alone
def test_a_prepared_loader_tells_its_sampler_the_epoch_at_once_and_still_resumes():
    def make():
        return Accelerator(cpu=True).prepare(
            DataLoader(Rows(8), batch_sampler=Reshuffling(8), seed=0)
        )

    def run(loader, states):
        batches = []
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            assert loader.batch_sampler.epoch == epoch or loader.position
            for batch in loader:
                batches.append(batch.tolist())
                states.append(loader.state_dict())
        return batches

    whole = run(make(), states := [])
    unprepared = DataLoader(Rows(8), batch_sampler=Reshuffling(8), seed=0)
    assert whole == flat(take(unprepared) for _ in unprepared.epochs(3))
    for step, state in enumerate(states, 1):
        (resumed := make()).load_state_dict(state)
        assert run(resumed, []) == whole[step:], step


class ShufflingInPlace(Reshuffling):
    def set_epoch(self, epoch):
        self.rows = getattr(self, "rows", list(range(self.size)))
        if epoch:
            self.random.shuffle(self.rows)


@alone
def test_a_prepared_loader_does_not_make_set_epoch_shuffle_twice():
    loader = Accelerator(cpu=True).prepare(DataLoader(Rows(8), batch_sampler=ShufflingInPlace(8)))
    theirs = ShufflingInPlace(8)
    for epoch in range(3):
        loader.set_epoch(epoch)
        theirs.set_epoch(epoch)
        assert take(loader) == list(theirs)
