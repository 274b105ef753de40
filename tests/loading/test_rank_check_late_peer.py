import pytest
import torch.distributed as dist

from seekloader import DataLoader, Topology
from tests.support.data import Rows, take
from tests.support.ranks import run_ranks


@pytest.mark.filterwarnings("error::seekloader.DataWarning")
def test_a_process_may_begin_after_another_with_its_data_rank_has_finished():
    def run(process):
        loader = DataLoader(Rows(8), 2, topology=Topology(process // 2, 2))
        if process == 1:
            dist.barrier()
        batches = take(loader)
        if process != 1:
            dist.barrier()
        return batches

    batches = run_ranks(4, run)
    assert batches[0] == batches[1] != batches[2] == batches[3]
