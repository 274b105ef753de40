"""Finding loader states, however they are nested, in files and checkpoint folders.

No code in a file ever runs: every pickle goes through one unpickler, which imports nothing.
Torch's own readers cannot do this job. `torch.load(weights_only=True)` opens no plain pickle and no
subclass of dict or list, such as Lightning's hyperparameters may be, and the reader of
torch.distributed.checkpoint unpickles `.metadata` with no restriction at all.
"""

import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

from seekloader.state.format import FORMAT, KEYS, RECORD

_MAX_JSON, _MAX_FIELD = 2**28, 2**26
_MAX_DEPTH, _MAX_FILES, _MAX_STATES = 3, 10_000, 10_000
_SHORT_TEXT, _CHUNK = 2**12, 2**18
_JSON_TEXT = re.compile(rb"[ -~]*")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in torch.save's old format
_SUFFIXES = (".json", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".tar", "")
_ZIP, _PICKLE, _OLD_PICKLE = b"PK", b"\x80", (b"(", b"}", b"]", b"c")
_DCP_INDEX = ".metadata"


class StoredState(NamedTuple):
    """A loader's state, and where it lies."""

    file: Path
    key: str
    """The keys that lead to it in that file."""
    saved: dict[str, Any]
    checkpoint: dict[Any, Any]
    """The file's outermost keys, where frameworks keep their own counters."""

    @property
    def where(self) -> str:
        return f"{self.file} ({self.key})" if self.key else str(self.file)


def find_states(path: Path) -> tuple[list[StoredState], list[str]]:
    """The states in a file or under a folder, and a line for each file that cannot be read.

    Raises ValueError, in one line, if there is no state.
    """
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}.") from None
    if not (is_folder or is_file):
        raise ValueError(
            f"{path}: {'not a regular' if path.exists() else 'no such'} file or folder."
        )
    states, unreadable = list[StoredState](), list[str]()
    for file in _files_under(path) if is_folder else [path]:
        try:
            search = _search_dcp if file.name == _DCP_INDEX else _search
            states += search(file, _read(file, by_name=is_file))
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else None
            unreadable.append(f"{file} cannot be read: {why or error}.")
    if not states and is_file and unreadable:
        raise ValueError(unreadable[0])
    if not states:
        hint = "Was it saved with the state_dict() of a seekloader.DataLoader?"
        raise ValueError(f"{path} holds no seekloader state. {[*unreadable, hint][0]}")
    return states, unreadable


def read_fields(file: Path) -> dict[Any, Any]:
    """The outermost keys or attributes in a file, or none if it cannot be read."""
    try:
        return fields_of(_read(file, by_name=False))
    except (OSError, ValueError):
        return {}


def fields_of(value: object) -> dict[Any, Any]:
    """The keys of a dict, or the keys and attributes of a pickled object."""
    return value.fields if isinstance(value, _Object) else value if isinstance(value, dict) else {}


def _files_under(folder: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= _MAX_DEPTH
        folders[:] = [] if deep else sorted(name for name in folders if not name.startswith("."))
        for file in (Path(parent, name) for name in sorted(names)):
            if file.suffix in _SUFFIXES and file.is_file():
                if (count := count + 1) > _MAX_FILES:
                    raise ValueError(f"{folder} holds too many files. Name one checkpoint.")
                yield file


def _read(file: Path, by_name: bool) -> object:
    """What a file holds. One that the user did not ask for `by_name` may be anything."""
    with file.open("rb") as stream:
        start = stream.peek()[:2]
        if not start and (by_name or file.suffix):
            raise ValueError("it is empty")
        if start.startswith((_ZIP, _PICKLE)) or (by_name and start.startswith(_OLD_PICKLE)):
            return _unpickle(stream)
    if not (by_name or file.suffix == ".json" or start.startswith((b"{", b"["))):
        return None
    if file.stat().st_size > _MAX_JSON:
        raise ValueError(f"it is no torch.save file or pickle, and over {_MAX_JSON >> 20} MB")
    text = file.read_bytes()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if not by_name and FORMAT.encode() not in text:
            return None
        raise ValueError(
            "it is not JSON, a torch.save file or a pickle, or it is cut short or damaged "
            f"({str(error)[:80]})"
        ) from None


def _unpickle(stream: IO[bytes]) -> object:
    """A pickle, or that of a torch.save file, whose tensors lie beside it and are never read."""
    is_zip, size = stream.read(2) == _ZIP, stream.seek(0, os.SEEK_END)
    stream.seek(0)
    try:
        if not is_zip:
            value = _Unpickler(stream).load()
            if value == _LEGACY_MAGIC:
                _, _, value = (_Unpickler(stream).load() for _ in range(3))
            return value
        archive = zipfile.ZipFile(stream)
        for member in archive.infolist():
            # torch.save does not compress, so a far larger member is none of its own.
            if member.filename.endswith("/data.pkl") and member.file_size <= 100 * size:
                inside: Any = archive.open(member)
                return _Unpickler(io.BufferedReader(inside)).load()
    except OSError:
        raise
    except Exception:  # Neither library lists what bad input may raise.
        kind = "zip archive" if is_zip else "pickle"
        raise ValueError(f"its {kind} is cut short or damaged") from None
    raise ValueError("it is a zip archive, but not one of torch.save")


class _Object:
    """Stands for every class and function that a pickle names, and keeps what it is given."""

    fields: dict[Any, Any]
    items: list[Any]
    """Its arguments, its elements, and a state that is no dict."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "_Object":
        self = object.__new__(_Object)  # `cls` is an instance if a call looked the class up.
        self.fields, self.items = keywords, list(arguments)
        return self

    def __call__(self, *arguments: Any) -> "_Object":
        return _Object(self, *arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.fields[key] = value

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict) and not self.fields:
            self.fields = state
        else:
            self.append(state)

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append


def _load_string(unpickler: Any, width: int) -> None:
    """Drop long text and bytes, such as an array's, unless they may be a state's JSON."""
    size = left = int.from_bytes(unpickler.read(width), "little")
    kept = []
    while left:
        if not (chunk := unpickler.read(min(left, _CHUNK))):
            raise EOFError
        left -= len(chunk)
        if size <= _SHORT_TEXT or _JSON_TEXT.fullmatch(chunk):
            kept.append(chunk)
    unpickler.append(b"".join(kept).decode(errors="replace"))


class _Unpickler(pickle._Unpickler):
    """Python's own, since the C one keeps all arrays, and allocates what a damaged index says."""

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        opcode[0]: partial(_load_string, width=width)
        for width, opcodes in (
            (4, (pickle.BINUNICODE, pickle.BINBYTES, pickle.BINSTRING)),
            (8, (pickle.BINUNICODE8, pickle.BINBYTES8, pickle.BYTEARRAY8)),
        )
        for opcode in opcodes
    }

    def find_class(self, module: str, name: str) -> Any:
        return _Object

    def persistent_load(self, pid: Any) -> None:
        return None


def _search(file: Path, checkpoint: object) -> list[StoredState]:
    found: list[StoredState] = []
    seen: set[int] = set()  # A pickle may refer to one object many times, or to itself.
    ahead: list[tuple[object, str]] = [(checkpoint, "")]
    while ahead:
        value, key = ahead.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        fields = fields_of(value)
        if fields.get("format") == FORMAT:
            found.append(StoredState(file, key, fields, fields_of(checkpoint)))
            if len(found) > _MAX_STATES:
                raise ValueError("it holds too many states")
            continue
        items = value.items if isinstance(value, _Object) else value
        numbered = enumerate(items) if isinstance(items, list | tuple) else ()
        for name, inner in reversed([*fields.items(), *numbered]):
            if isinstance(inner, _Object | dict | list | tuple):
                label = name[:80] if isinstance(name, str) else name if type(name) is int else "?"
                ahead.append((inner, f"{key}.{label}".lstrip(".")[-300:]))
    return found


def _search_dcp(index: Path, metadata: object) -> list[StoredState]:
    """torch.distributed.checkpoint stores each value by itself, under its dotted path."""
    places = {
        name: fields_of(place)
        for item, place in fields_of(fields_of(metadata).get("storage_data")).items()
        if isinstance(name := fields_of(item).get("fqn"), str)
    }
    found = []
    for prefix in (n.removesuffix("format") for n in places if n.rpartition(".")[2] == "format"):
        present = [key for key in KEYS if prefix + key in places]
        if RECORD in present:
            saved = {key: _dcp_value(index.parent, places[prefix + key]) for key in present}
            if saved["format"] == FORMAT:
                found.append(StoredState(index, prefix.rstrip("."), saved, {}))
    return found


def _dcp_value(folder: Path, place: dict[Any, Any]) -> object:
    name, offset, length = (place.get(key, -1) for key in ("relative_path", "offset", "length"))
    numbers = type(offset) is int and type(length) is int and 0 <= length <= _MAX_FIELD
    file = folder / Path(name).name if isinstance(name, str) else folder
    if not numbers or not file.is_file() or not 0 <= offset <= file.stat().st_size:
        raise ValueError("a file that it names is missing or cut short")
    with file.open("rb") as stream:
        stream.seek(offset)
        return _unpickle(io.BytesIO(stream.read(length)))
