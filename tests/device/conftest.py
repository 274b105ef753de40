import pytest

from seekloader.workers import device
from tests.device.pretended import Gpus


@pytest.fixture
def gpus(monkeypatch):
    yield Gpus(monkeypatch)
    device._side_stream.cache_clear()
