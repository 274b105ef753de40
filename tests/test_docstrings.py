"""Every public class and function has a docstring with an example, and the examples run."""

import doctest
import inspect

import pytest
import torch

import seekloader
from tests.support.ranks import run_apart

NAMES = [name for name in seekloader.__all__ if not name.endswith(("Error", "Warning"))]


def own_methods(kind):
    members = inspect.getmembers(kind, inspect.isroutine) if inspect.isclass(kind) else ()
    public = (method for name, method in members if not name.startswith("_"))
    return [m for m in public if str(getattr(m, "__module__", "")).startswith("seekloader")]


@pytest.mark.parametrize("name", NAMES)
def test_it_is_documented(name):
    public = getattr(seekloader, name)
    assert "Example::" in public.__doc__
    assert [method.__name__ for method in own_methods(public) if not inspect.getdoc(method)] == []


@pytest.mark.parametrize("name", NAMES)
def test_its_examples_run(name, tmp_path, monkeypatch):
    def run():
        public, runner, report = getattr(seekloader, name), doctest.DocTestRunner(), []
        bases = public.__mro__ if inspect.isclass(public) else [public]
        names = {"seekloader": seekloader, "torch": torch, "__name__": "__main__"}
        for part in (base for base in bases if base.__module__.startswith("seekloader")):
            for test in doctest.DocTestFinder().find(part, globs=names):
                runner.run(test, out=report.append)
        return "".join(report)

    monkeypatch.chdir(tmp_path)
    assert run_apart(run) == ""
