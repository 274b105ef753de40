"""Taking an object apart and making it again, without a call of its class's code.

A class's own pickling may drop attributes, and it runs `__new__` or `__setitem__` once more on what
they have already converted.
"""

import sys
from collections import OrderedDict, defaultdict
from itertools import chain
from types import (
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

_MAPPINGS = (dict, OrderedDict, defaultdict)
_BASES = (object, SimpleNamespace, tuple, list, *_MAPPINGS)
_WRITTEN_IN_C = (GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType)
_NOT_SLOTS = ("__dict__", "__weakref__")
_MODES = ("1", "L", "LA", "I", "I;16", "F", "RGB", "RGBA", "CMYK")  # with no palette
_UNSET = object()


class Maker:
    """For one type. `make(*parts(value))` is a copy that holds the same objects."""

    def takes(self, value: Any) -> bool:
        raise NotImplementedError

    def parts(self, value: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def make(self, *parts: Any) -> Any:
        raise NotImplementedError


def maker_of(kind: type) -> Maker | None:
    """None if its instances have more than shows, or do something as they go."""
    if kind is np.ndarray:
        return _ObjectArrays()
    if kind.__name__ == "ImagingCore" and "PIL.Image" in sys.modules:
        return _Pixels()
    base: Any = kind
    while not any(_own(base, _WRITTEN_IN_C)):
        base = base.__base__
    if base not in _BASES or kind is object or any("__del__" in vars(one) for one in kind.__mro__):
        return None
    try:
        base.__new__(kind)
        return _Instances(kind, base)
    except TypeError:
        return None


def _own(kind: type, types: tuple[type, ...]) -> list[Any]:
    """The descriptors that came with a class."""
    found = (one for one in vars(kind).values() if type(one) in types)
    return [one for one in found if one.__objclass__ is kind and one.__name__ not in _NOT_SLOTS]


class _Instances(Maker):
    """Of a class that adds only attributes and slots to one of `_BASES`."""

    def __init__(self, kind: type, base: Any) -> None:
        self._kind, self._base = kind, base
        self._slots = [slot for one in kind.__mro__ for slot in _own(one, (MemberDescriptorType,))]
        dicts = [vars(one)["__dict__"] for one in kind.__mro__ if "__dict__" in vars(one)]
        if any(type(one) not in (GetSetDescriptorType, MemberDescriptorType) for one in dicts):
            raise TypeError("It is a proxy.")
        self._vars: Any = dicts[0].__get__ if dicts else lambda _: {}

    def takes(self, value: Any) -> bool:
        return True

    def parts(self, value: Any) -> tuple[Any, ...]:
        base, attributes = self._base, self._vars(value)
        items = base.__iter__(value) if base in (tuple, list) else ()
        if base in _MAPPINGS:
            items = chain.from_iterable(base.items(value))
        slots = (_value_in(slot, value) for slot in self._slots)
        return tuple(attributes), *attributes.values(), *slots, *items

    def make(self, *parts: Any) -> Any:
        base, names = self._base, parts[0]
        slots, items = parts[1 + len(names) :], parts[1 + len(names) + len(self._slots) :]
        value = tuple.__new__(self._kind, items) if base is tuple else base.__new__(self._kind)
        if base is list:
            list.extend(value, items)
        elif base in _MAPPINGS:
            for key, item in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(value, key, item)
        self._vars(value).update(zip(names, parts[1:], strict=False))
        for slot, part in zip(self._slots, slots, strict=False):
            if part is not _UNSET:
                slot.__set__(value, part)
        return value


def _value_in(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return _UNSET


class _ObjectArrays(Maker):
    """Such as the rows of a data frame's `values`."""

    def takes(self, value: Any) -> bool:
        is_plain = value.dtype == object and value.dtype.isbuiltin and value.flags.writeable
        return bool(is_plain and value.ndim == 1 and value.base is None)

    def parts(self, value: Any) -> tuple[Any, ...]:
        return tuple(value)

    def make(self, *parts: Any) -> Any:
        return np.fromiter(parts, object, len(parts))


class _Pixels(Maker):
    """What an image of Pillow's holds once it is decoded."""

    def takes(self, value: Any) -> bool:
        return value.mode in _MODES

    def parts(self, value: Any) -> tuple[Any, ...]:
        return value.mode, value.size, sys.modules["PIL.Image"].Image()._new(value).tobytes()

    def make(self, *parts: Any) -> Any:
        return sys.modules["PIL.Image"].frombytes(*parts).im
