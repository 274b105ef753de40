"""Reading the shape of a pickle without unpickling it.

Nothing is imported or called. Every object becomes an inert `Node` that holds whatever the pickle
puts into it, and bulk data is passed over, so any checkpoint opens in little memory.
"""

import pickletools
from typing import IO, Any, NamedTuple

_MAX_OPCODES = 30_000_000
_SHORT = 4096
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_BULK = {
    **dict.fromkeys(("BINUNICODE", "BINBYTES", "BINSTRING", "LONG4"), 4),
    **dict.fromkeys(("BINUNICODE8", "BINBYTES8", "BYTEARRAY8"), 8),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SEQUENCES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "EMPTY_TUPLE": 0, "EMPTY_LIST": 0}
_CALLS = {
    "REDUCE": 2,
    "NEWOBJ": 2,
    "NEWOBJ_EX": 3,
    "STACK_GLOBAL": 2,
    "BINPERSID": 1,
    **dict.fromkeys(("GLOBAL", "PERSID", "EXT1", "EXT2", "EXT4", "NEXT_BUFFER"), 0),
    **dict.fromkeys(("EMPTY_DICT", "EMPTY_SET"), 0),
}


class Node:
    """A dict or any other object. Being hashed by identity, it is safe as a key."""

    __slots__ = ("fields", "items")

    def __init__(self, items: list[Any]) -> None:
        self.fields: dict[Any, Any] = {}
        """Its keys or attributes."""
        self.items = items
        """All else that it was given: arguments, elements, a state that is no dict."""

    def set(self, flat: list[Any]) -> None:
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            self.fields[Node(key) if isinstance(key, list) else key] = value


class LongText(NamedTuple):
    """A string that was left in the file."""

    offset: int
    size: int

    def read(self, file: IO[bytes]) -> str:
        file.seek(self.offset)
        return file.read(self.size).decode(errors="replace")


def read_pickle(file: IO[bytes], size: int) -> Any:
    """The next pickle in a file of `size` bytes. Raises ValueError if it is not a whole one."""
    machine = _Machine()
    lines: Any = _Lines(file)
    try:
        for _ in range(_MAX_OPCODES):
            opcode = _OPCODES[file.read(1)[0]]
            if opcode.name == "STOP":
                return machine.stack.pop()
            if opcode.name in _BULK:
                machine.stack.append(_bulk(file, size, opcode.name))
            else:
                machine.run(opcode.name, opcode.arg and opcode.arg.reader(lines))
    except (LookupError, ValueError, TypeError, AttributeError):
        raise ValueError("its pickle is cut short or damaged") from None
    raise ValueError("its pickle holds too many objects")


class _Lines:
    """A file whose lines have an end. Bytes that are no pickle may have no line break."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self._file = file.read, file

    def readline(self) -> bytes:
        return self._file.readline(2**24)


def _bulk(file: IO[bytes], size: int, name: str) -> str | LongText | None:
    length = int.from_bytes(file.read(_BULK[name]), "little")
    start, is_text = file.tell(), "UNICODE" in name
    if start + length > size:
        raise ValueError
    if is_text and length <= _SHORT:
        return file.read(length).decode(errors="replace")
    file.seek(start + length)
    return LongText(start, length) if is_text else None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case _ if name in _SEQUENCES:
                stack.append(self._pop(_SEQUENCES[name]))
            case _ if name in _CALLS:
                stack.append(Node(self._pop(_CALLS[name])))
            case "TUPLE" | "LIST" | "FROZENSET" | "INST" | "OBJ":
                items = self._marked()
                stack.append(Node(items) if name in ("INST", "OBJ") else items)
            case "DICT":
                node = Node([])
                node.set(self._marked())
                stack.append(node)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if name == "APPEND" else self._marked()
                (stack[-1] if isinstance(stack[-1], list) else stack[-1].items).extend(items)
            case "SETITEM" | "SETITEMS":
                flat = self._pop(2) if name == "SETITEM" else self._marked()
                stack[-1].set(flat)
            case "BUILD":
                state = stack.pop()
                if isinstance(state, Node) and not (state.items or stack[-1].fields):
                    stack[-1].fields = state.fields
                else:
                    stack[-1].items.append(state)
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _:  # a number or a short string
                stack.append(_CONSTANTS.get(name, argument))

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())
