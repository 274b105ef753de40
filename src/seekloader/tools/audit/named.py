"""Functions named as text, and imported only in the process that calls them."""

import os
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any


class Named:
    """The function `module:name` or `path/to/file.py:name`."""

    def __init__(self, text: str) -> None:
        module, _, self._name = text.rpartition(":")
        self._text, self._folder = text, os.getcwd()
        if module.endswith(".py"):
            self._folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
        self._module = module
        if not module or module.startswith(".") or not self._name.replace(".", "_").isidentifier():
            raise ValueError(f"Expected module:function, such as train:make_loader, not {text!r}.")

    def __str__(self) -> str:
        return self._text

    def __call__(self, *arguments: Any) -> Any:
        return self.resolve()(*arguments)

    def resolve(self) -> Callable[..., Any]:
        if self._module not in sys.modules and self._folder not in sys.path[:1]:
            sys.path.insert(0, self._folder)
        module = sys.modules.get(self._module) or import_module(self._module)
        function: Any = reduce(getattr, self._name.split("."), module)
        if not callable(function):
            raise TypeError(f"{self} is a {type(function).__name__}, not a function.")
        return function  # type: ignore[no-any-return]
