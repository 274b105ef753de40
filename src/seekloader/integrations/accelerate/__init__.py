"""Accelerate keeps a seekloader.DataLoader as it is. See docs/accelerate.md.

Nothing here is for users to call: these are the handlers of `seekloader.hooks`. The package is
imported in any program that has imported Accelerate, so it must load under every version of it.
"""

from seekloader.integrations.accelerate.accelerator import flag_used
from seekloader.integrations.accelerate.guards import dataset_read, epoch_set, sampler_iterated
from seekloader.integrations.accelerate.prepare import loader_epoch_set

__all__ = ["dataset_read", "epoch_set", "flag_used", "loader_epoch_set", "sampler_iterated"]
