"""Each library's shuffled, in-order loader, at the same batch size and concurrency."""

from itertools import chain, repeat

import torch
from torch.utils import data
from torch.utils._pytree import tree_map

import seekloader

OURS = "seekloader"
PREFETCH = 2  # batches for each worker: torch's default


def ours(dataset, batch_size, workers, **more):
    return seekloader.DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, **more)


def stock(dataset, batch_size, workers, **more):
    return data.DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, **more)


def stateful(dataset, batch_size, workers, **more):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size, shuffle=True, num_workers=workers, **more)


def collate_to_numpy(rows):
    return tree_map(torch.Tensor.numpy, data.default_collate(rows))


def grain_pipeline(dataset, batch_size, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    # Grain's shared memory carries NumPy arrays, and a view of a tensor as one costs nothing.
    collate = collate_to_numpy if workers else data.default_collate
    batches = grain.MapDataset.source(dataset).shuffle(seed=0).batch(batch_size, batch_fn=collate)
    batches = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if not workers:
        return batches
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=PREFETCH)
    return batches.mp_prefetch(options, worker_init_fn=one_thread)


def one_thread(*_):
    torch.set_num_threads(1)


def spdl_processes(dataset, batch_size, workers):
    from spdl.dataloader import get_pytorch_dataloader

    return get_pytorch_dataloader(dataset, batch_size, True, num_workers=workers, in_order=True)


class SpdlThreads:
    def __init__(self, dataset, batch_size, workers):
        self.dataset, self.workers = dataset, workers
        self.batches = data.BatchSampler(data.RandomSampler(dataset), batch_size, False)

    def fetch(self, indices):
        return data.default_collate([self.dataset[index] for index in indices])

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(self.batches)
        builder = builder.pipe(self.fetch, concurrency=self.workers, output_order="input")
        pipeline = builder.add_sink(PREFETCH * self.workers).build(num_threads=self.workers)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()


CONTENDERS = {
    OURS: ours,
    "torch": stock,
    "torchdata": stateful,
    "Grain": grain_pipeline,
    "SPDL processes": spdl_processes,
    "SPDL threads": SpdlThreads,
}


def able(workers):
    """The contenders that can run with this many workers."""
    return [name for name in CONTENDERS if workers or not name.startswith("SPDL")]


def endless(loader):
    return chain.from_iterable(repeat(loader))
