import os
import warnings

import pytest


@pytest.fixture(autouse=True)
def _apart(monkeypatch, tmp_path):
    """Lightning writes to the working folder and the environment, and has much advice."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="(pytorch_)?lightning")
        yield
    os.environ.clear()
    os.environ.update(before)
