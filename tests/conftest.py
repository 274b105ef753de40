import os
import re

# Ranks are forked from the test process, which is safe only while it has no thread pools.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# Tests need no network, and these would ask it.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    """An adapter's test is marked if its path, name or parameter has the word verl."""
    if {"integrations", "verl"} <= set(re.findall("[a-z]+", item.nodeid)):
        item.add_marker("verl")
