"""Run a function once a module has been imported, without importing it.

verl loads its external modules halfway through its own import. Its trainers cannot be imported
from there, and most processes of a job never need them.
"""

import sys
from collections.abc import Callable, Mapping
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from seekloader.integrations._patching import wrap

Patch = Callable[[ModuleType], None]


def when_imported(patches: Mapping[str, Patch]) -> None:
    """Apply each patch to the module of its name: now if that is loaded, or else when it is."""
    sys.meta_path.insert(0, _Finder(patches))
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name])


class _Finder(MetaPathFinder):
    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self._patches = patches
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)  # The search below asks this finder too.
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Patch, module: ModuleType) -> None:
        execute(module)
        if module.__name__ in self._patches:  # One loader may serve many modules.
            self._patches[module.__name__](module)
