import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from shutil import copy, copytree, ignore_patterns

import psutil
import pytest

from seekloader.tools.cli import demo
from seekloader.tools.cli.main import main

PROJECT = Path(__file__).parents[3]


@pytest.fixture
def wheel(tmp_path):
    """The package as a wheel holds it, unpacked."""
    source = tmp_path / "source"
    copytree(PROJECT / "src", source / "src", ignore=ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        copy(PROJECT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # short enough for the demo to work in
        yield Path(name)


def test_the_demo_runs_from_a_wheel_and_leaves_nothing_behind(wheel, folder, monkeypatch):
    assert (wheel / "seekloader" / "py.typed").exists()
    monkeypatch.setenv("PYTHONPATH", str(wheel), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(folder))
    command = [sys.executable, "-m", "seekloader", "demo"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    ours, torchs = re.findall(r"DataLoader\W+(\d+)\W+(\d+)\W+(\S+)", done.stdout)
    assert ours[:2] == ("0", "0")
    assert float(ours[2]) < 1e-12
    assert torchs[:2] == ("720", "720")  # the 15 steps before the checkpoint
    assert float(torchs[2]) > 1e-3
    assert not list(folder.iterdir())
    commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    assert not [command for command in commands if str(folder) in command]


@pytest.mark.parametrize(("rows", "weight"), [([[0, 0]], 0.0), ([[0, 1]], 1e-6)])
def test_the_demo_fails_if_our_run_differs(monkeypatch, rows, weight):
    def job(folder, *_):
        for kind in demo.LOADERS:
            for name, result in (("unbroken", ([[0, 1]], [0.0])), ("resumed", (rows, [weight]))):
                text = json.dumps(dict(zip(("rows", "weights"), result, strict=True)))
                (folder / f"{kind}-{name}.json").write_text(text)

    monkeypatch.setattr(demo, "_torchrun", job)
    assert main(["demo"]) == 1


@pytest.mark.parametrize("content", [None, b"", b"[red]short"])
def test_a_missing_or_short_file_gets_one_line(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert main(["demo", str(tmp_path / "text")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path / "text") in line


@pytest.mark.parametrize(("content", "status"), [(b"short", 2), (b"long" * 20, 1)])
def test_a_files_name_and_a_jobs_output_are_printed_as_text(
    tmp_path, capsys, monkeypatch, content, status
):
    def job(*_):
        raise demo._JobError("output\x1b[2J\nmore")

    monkeypatch.setattr(demo, "_torchrun", job)
    monkeypatch.chdir(tmp_path)
    Path(name := "\x1b[2J\n:smile:[red]").write_bytes(content)
    assert main(["demo", name]) == status
    printed = "".join(capsys.readouterr())
    assert r"\x1b[2J\n:smile:[red]" in printed
    assert "\x1b" not in printed
