"""Finding loader states, however they are nested, in files and checkpoint folders."""

import io
import json
import mmap
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from seekloader.state.envelope import FORMAT, KEYS, RECORD
from seekloader.tools.cli.pickles import LongText, Node, read_pickle

_MAX_JSON, _MAX_FIELD, _MAX_PICKLE = 2**28, 2**26, 2**34
_SMALL_JSON = 2**20
_MAX_DEPTH, _MAX_FILES, _MAX_STATES = 3, 10_000, 10_000
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first of the pickles in torch.save's old format
_SUFFIXES = (".json", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".tar", "")
_DCP_INDEX = ".metadata"
_UNREADABLE = (
    *(OSError, ValueError, EOFError, RecursionError, NotImplementedError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)


class Found(NamedTuple):
    file: Path
    key: str
    """The keys that lead to it in that file."""
    saved: dict[str, Any]
    top: dict[Any, Any]
    """The file's outermost keys, where frameworks keep their own counters."""


class Search(NamedTuple):
    states: list[Found]
    unreadable: list[str]


def find_states(path: Path) -> Search:
    """Raises ValueError, in one line, if there are none."""
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}.") from None
    if not (is_folder or is_file):
        raise ValueError(
            f"{path}: {'not a regular' if path.exists() else 'no such'} file or folder."
        )
    search = Search([], [])
    for file in _files_under(path) if is_folder else [path]:
        try:
            search.states.extend(_states_in(file, named=is_file))
        except _UNREADABLE as error:
            why = error.strerror if isinstance(error, OSError) else None
            search.unreadable.append(f"{file} cannot be read: {why or error}.")
    if not search.states and is_file and search.unreadable:
        raise ValueError(search.unreadable[0])
    if not search.states:
        hint = "Was it saved with the state_dict() of a seekloader.DataLoader?"
        raise ValueError(f"{path} holds no seekloader state. {[*search.unreadable, hint][0]}")
    return search


def top_of(file: Path) -> dict[Any, Any]:
    """The outermost keys or attributes of a pickled file, or none if it cannot be read."""
    try:
        with _opened(file) as (value, _):
            return fields_of(value)
    except _UNREADABLE:
        return {}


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


def _states_in(file: Path, named: bool) -> list[Found]:
    """A file that was not `named` may be anything, and is passed over unless it looks like ours."""
    with file.open("rb") as raw:
        start = raw.read(4096)
    if not start and (named or file.suffix):
        raise ValueError("it is empty")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] in (b"{", b"["):
        return _search(file, _read_json(file, named), None)
    # Pickles of protocols 0 and 1 have no mark of their own.
    if not start.startswith((b"PK", b"\x80", *((b"(", b"}", b"]", b"c") if named else ()))):
        if named:
            raise ValueError("it is not JSON, a torch.save file or a pickle")
        return []
    with _opened(file) as (value, stream):
        if file.name == _DCP_INDEX:
            return _distributed_states(file, value)
        return _search(file, value, stream)


def _read_json(file: Path, named: bool) -> Any:
    size = file.stat().st_size
    if size > _MAX_JSON:
        raise ValueError(f"it is over {_MAX_JSON >> 20} MB of JSON")
    if not named or size > _SMALL_JSON:  # Parsing costs far more than a search.
        with file.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as view:
            if view.find(f'"{FORMAT}"'.encode()) < 0:
                return None
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its JSON is cut short or damaged ({str(error)[:80]})") from None


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[Any, IO[bytes]]]:
    """The outline of a torch.save file or a pickle, and the stream that its long texts are in."""
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as raw:
        is_zip, size = raw.read(2) == b"PK", raw.seek(0, os.SEEK_END)
        raw.seek(0)
        if not is_zip:
            value = read_pickle(raw, size)
            if type(value) is int and value == _LEGACY_MAGIC:
                _, _, value = (read_pickle(raw, size) for _ in range(3))
            yield value, raw
            return
        try:
            archive = zipfile.ZipFile(raw)
        except zipfile.BadZipFile:
            raise ValueError("its zip archive is cut short or damaged") from None
        member = next((m for m in archive.infolist() if m.filename.endswith("/data.pkl")), None)
        if member is None:
            raise ValueError("it is a zip archive, but not one of torch.save")
        if member.file_size > min(_MAX_PICKLE, 100 * size):  # torch.save does not compress
            raise ValueError("it claims an absurd size")
        inside: Any = archive.open(member)
        inside.MAX_SEEK_READ = 2**18  # It seeks by reading, 16 MB at a time unless told.
        with io.BufferedReader(inside) as stream:
            yield read_pickle(stream, member.file_size), stream


def _search(file: Path, top: Any, stream: IO[bytes] | None) -> list[Found]:
    found: list[Found] = []
    seen: set[int] = set()  # A pickle may refer to one object many times, or to itself.
    ahead: list[tuple[Any, str]] = [(top, "")]
    while ahead:
        value, key = ahead.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        fields = fields_of(value)
        if isinstance(marker := fields.get("format"), str) and marker == FORMAT:
            saved = {name: _whole(field, stream) for name, field in fields.items()}
            found.append(Found(file, key, saved, fields_of(top)))
            if len(found) > _MAX_STATES:
                raise ValueError("it holds too many states")
            continue
        items = value if isinstance(value, list) else value.items if isinstance(value, Node) else []
        for name, inner in reversed([*fields.items(), *enumerate(items)]):
            if isinstance(inner, Node | dict | list):
                label = name[:80] if isinstance(name, str) else name if type(name) is int else "?"
                ahead.append((inner, f"{key}.{label}".lstrip(".")[-300:]))
    return found


def _distributed_states(index: Path, metadata: Any) -> list[Found]:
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
            saved = {key: _distributed_value(index.parent, places[prefix + key]) for key in present}
            found += [Found(index, prefix.rstrip("."), saved, {})] * (saved["format"] == FORMAT)
    return found


def _distributed_value(folder: Path, place: dict[Any, Any]) -> Any:
    name, offset, length = (place.get(key, -1) for key in ("relative_path", "offset", "length"))
    numbers = type(offset) is int and type(length) is int and 0 <= length <= _MAX_FIELD
    file = folder / Path(name).name if isinstance(name, str) else folder
    if not numbers or not file.is_file() or not 0 <= offset <= file.stat().st_size:
        raise ValueError("a file that it names is missing or cut short")
    with file.open("rb") as raw:
        raw.seek(offset)
        with _opened(raw.read(length)) as (value, stream):
            return _whole(value, stream)


def _whole(value: Any, stream: IO[bytes] | None) -> Any:
    if isinstance(value, LongText) and stream is not None:
        if value.size > _MAX_FIELD:
            raise ValueError(f"its state has a field of {value.size} bytes")
        return value.read(stream)
    return value


def fields_of(value: Any) -> dict[Any, Any]:
    return value.fields if isinstance(value, Node) else value if isinstance(value, dict) else {}
