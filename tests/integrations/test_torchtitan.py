"""The adapter under torchtitan's own classes. The cases are in titan_cases.py."""

import re
import traceback
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.ranks import run_apart

CASES = re.findall(r"^def (case_\w+)", Path(__file__).with_name("titan_cases.py").read_text(), re.M)
pytestmark = pytest.mark.newest


def test_torchtitan(tmp_path):
    """One test, since the import takes longer than all cases, and changes torch for good."""

    def failures():
        cases, found = import_module("tests.integrations.titan_cases"), []
        for name in CASES:
            try:
                run_apart(getattr(cases, name), tmp_path / name)
            except AssertionError:
                found.append(f"{name}: {traceback.format_exc()}")
        return "\n".join(found)

    assert CASES
    if found := run_apart(failures):
        pytest.fail(found, pytrace=False)
