"""The samplers that a loader builds for itself."""

from torch.utils import data

from seekloader.samplers import basic

# Frameworks ask `isinstance` of torch's classes whether a loader shuffles. The public samplers do
# not answer so, because in torch's own loader Accelerate would then replace them with its own.


class SequentialSampler(basic.SequentialSampler, data.SequentialSampler):
    """What `shuffle=False` builds."""

    _asks_to_split = None


class RandomSampler(basic.RandomSampler, data.RandomSampler):
    """What `shuffle=True` builds."""

    _asks_to_split = None
    generator = None
