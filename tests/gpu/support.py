"""Each test runs in forked processes, so the test process itself never starts CUDA."""

from datetime import timedelta
from functools import wraps

import torch
import torch.distributed as dist

from tests.support.ranks import run_apart, run_ranks


def apart(test):
    @wraps(test)
    def launched(**fixtures):
        def run():
            torch.zeros(1, device=fixtures["device"])  # Workers are forked after CUDA has started.
            test(**fixtures)

        run_apart(run)

    return launched


def in_a_group(test):
    """On two gloo ranks, or on NCCL with a rank for each of up to two GPUs."""

    @wraps(test)
    def launched(**fixtures):
        cuda = fixtures["device"] == "cuda"

        def run(rank):
            if cuda:
                torch.cuda.set_device(rank)
            dist.init_process_group("nccl" if cuda else "gloo", timeout=timedelta(seconds=120))
            dist.all_reduce(torch.zeros(1, device=fixtures["device"]))  # NCCL starts on first use.
            test(**fixtures)
            dist.barrier()
            dist.destroy_process_group()

        run_ranks(max(min(torch.cuda.device_count(), 2), 1) if cuda else 2, run, group=False)

    return launched
