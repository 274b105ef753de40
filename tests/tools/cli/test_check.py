import json
import subprocess
import sys

import pytest

from seekloader.tools.cli.main import main

FACTORIES = """
import os

import seekloader
from torch.utils import data

print("noise at import")


class Stream(data.IterableDataset):
    def __iter__(self):
        return ({"id": f"[red]doc\\x1b{n}"} for n in range(16))


def sound():
    print("noise")
    os.write(1, b"more noise")
    return seekloader.DataLoader(range(40), 4, shuffle=True, shard=True)


def undecided():
    return seekloader.DataLoader(range(40), 4, shuffle=True)


def unsharded():
    return data.DataLoader(Stream(), 4)


def raises():
    raise KeyError("[/oops]")


def doc_id(sample):
    return sample["id"]
"""


@pytest.fixture(autouse=True)
def factories(tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)


def test_json_is_all_that_is_printed():
    command = [sys.executable, "-m", "seekloader", "check", "factories:sound", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert (report["ok"], report["findings"], done.stderr) == (True, [], "")


def test_findings_give_status_1_and_plain_text(capsys):
    assert main(["check", "factories.py:unsharded", "--key", "factories:doc_id"]) == 1
    out = capsys.readouterr().out
    assert "duplicated: 16 rows" in out
    assert "+" * 16 in out
    assert "'[red]doc\\x1b0'" in out
    assert "\x1b" not in out


def test_a_loader_that_refuses_gives_status_1_with_its_cause_and_fix(capsys):
    assert main(["check", "factories:undecided"]) == 1
    out, err = capsys.readouterr()
    assert "cause: There are 2 ranks" in out and "fix:   Pass shard=True" in out
    assert out.endswith("FAILED: refused.\n") and not err


@pytest.mark.parametrize("arguments", ["demo a {}", "demo {}", "{}", "check {}", "inspect {}"])
def test_escapes_in_an_argument_are_printed_as_text(arguments, capsys):
    assert main(arguments.format("\x1b[2Jname").split()) == 2
    err = capsys.readouterr().err
    assert "\\x1b[2Jname" in err and "\x1b" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("factories", "Expected module:function"),
        ("factories:sound --ranks two", "whole number"),
        ("factories:sound --ranks 0", "at least 1"),
        ("absent:sound", "No module named 'absent'"),
        ("factories:absent", "no attribute 'absent'"),
        ("factories:FACTORY --key factories", "Expected module:function"),
        ("factories:raises", "KeyError: '[/oops]'"),
        ("factories:unsharded", "--key"),
    ],
)
def test_usage_errors_give_status_2(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_an_error_is_json_too(capsys):
    assert main(["check", "factories:raises", "--json"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] is False
    assert "KeyError" in report["error"]


def test_help_and_inspect_do_not_import_torch():
    script = """
import sys
from seekloader.tools.cli.main import main

for arguments in (["--help"], ["--version"], ["check", "--help"]):
    assert main(arguments) == 0
assert not {"torch", "numpy", "rich"} & set(sys.modules)
assert main(["inspect", "factories.py"]) == 2
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(command in done.stdout for command in ("demo", "check", "inspect"))
