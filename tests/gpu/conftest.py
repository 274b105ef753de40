"""`make test-gpu` runs these tests on a GPU. `make test-all` runs the same code on the CPU."""

import os

import pytest


@pytest.fixture
def device():
    return os.environ.get("SEEKLOADER_TEST_DEVICE", "cpu")
