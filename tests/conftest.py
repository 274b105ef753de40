import fcntl
import gc
import multiprocessing
import os
import re

# Ranks are forked from the test process, which is safe only while it has no thread pools.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Tests need no network, and these would ask it.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), f"{os.path.dirname(__file__)}/support/startup"])
)

# Gloo's reading thread spins on a lock. If it may displace the thread that holds it, as by default,
# a collective wastes a time slice. Children inherit the policy.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
from hypothesis import HealthCheck, Phase, settings

# Python 3.14 has another default. Tests of the other methods name them.
multiprocessing.set_start_method("fork", force=True)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    # To shrink an example that starts processes takes minutes.
    phases=(Phase.explicit, Phase.generate),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def pretended_accelerator(monkeypatch):
    """Has torch call a batch's own `pin_memory`."""
    import torch

    pretence = {"is_available": True, "current_accelerator": None, "current_device_index": 0}
    for name, value in {**pretence, "set_device_index": None}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value: value)
    if torch.__version__ < "2.7":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each collection of garbage would go over all that the frameworks have imported."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    """An adapter's test is marked if its path, name or parameter has the word verl."""
    if {"integrations", "verl"} <= set(re.findall("[a-z]+", item.nodeid)):
        item.add_marker("verl")


@pytest.fixture(autouse=True)
def _in_turn(request):
    """Other processes' tests pause for one that is marked `alone`. Any two files serve as locks."""
    alone = request.node.get_closest_marker("alone")
    with open(request.config.inipath) as door, open(__file__) as room:
        fcntl.flock(door, fcntl.LOCK_EX)
        fcntl.flock(room, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(door, fcntl.LOCK_UN)
        yield
        fcntl.flock(room, fcntl.LOCK_UN)  # Closing is not enough if a fork has the file too.


@pytest.fixture(autouse=True)
def _seeded():
    """A loader with no seed draws one from torch."""
    import torch

    torch.manual_seed(0)
