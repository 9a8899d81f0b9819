"""The manifest: the one file that says what an index is, but for the changes in its log."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, cast

import xxhash

from nearvote.contract import InvalidInputError, Kind, NotFoundError, UnsupportedError
from nearvote.store.files import Descriptor, File, damaged, file_errors
from nearvote.store.log import Log
from nearvote.store.migration import from_format_1

MANIFEST = "nearvote.json"
FORMAT = 2

Location: TypeAlias = str | os.PathLike[str]


class Part(TypedDict):
    """Something stored as settings and arrays: a searcher, the labels, the normalisation."""

    settings: dict[str, Any]
    files: dict[str, File]


class SegmentRecord(TypedDict):
    """One segment."""

    kind: Kind
    trained: int | None
    parts: dict[str, Part]


class Manifest(TypedDict):
    """A snapshot, but for its arrays. On disk it also has `format` and `checksum`."""

    identity: str
    version: str
    log: str | None  # None in format 1
    pipeline: dict[str, Any]
    geometry: dict[str, Any]
    fields: list[str]
    settings: dict[str, Any]
    drift: list[float]
    parts: dict[str, Part]
    segments: list[SegmentRecord]


class OpenManifest:
    """A folder's manifest, read and verified. Its file stays open, so that no later one can get the same inode."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, str(folder / MANIFEST)
        with file_errors("read", folder / MANIFEST):
            try:
                self._file = Descriptor(folder / MANIFEST)
            except (FileNotFoundError, NotADirectoryError) as error:
                why = "it is a file, and an index is a folder" if folder.is_file() else "there is no such folder"
                if folder.is_dir():
                    why = f"it holds no {MANIFEST}. `nearvote build DATA --out FOLDER` makes an index"
                raise NotFoundError(f"There is no index at {folder}: {why}.") from error
            self._state = _state(os.fstat(self._file.number))
            self.content = _decode(folder / MANIFEST, os.pread(self._file.number, self._state[-1], 0))
        self.identity = self.content["identity"]

    def is_current(self) -> bool:
        """Whether the folder still has this manifest."""
        try:
            return _state(os.stat(self._path)) == self._state  # noqa: PTH116 - every commit asks
        except OSError:
            return False

    def open_log(self) -> Log | None:
        """Its log, unread."""
        return Log(self._folder / name, self.content["version"]) if (name := self.content["log"]) else None


def as_folder(path: Location) -> Path:
    """A user's path to an index."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise InvalidInputError(f"An index's location is the path of a folder, not {path!r:.60}.")
    return Path(path).expanduser()


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size


def _decode(path: Path, text: bytes) -> Manifest:
    try:
        content = json.loads(text)
        if content["format"] > FORMAT:
            raise UnsupportedError(
                f"{path} has format {content['format']}, and this release reads format {FORMAT}. Upgrade nearvote."
            )
        checksum = content.pop("checksum")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, "it is not a whole manifest") from error
    if checksum != _checksum(content):
        raise damaged(path, "it does not match its checksum (use `nearvote set` to change the defaults)")
    return cast(Manifest, from_format_1(content) if content.pop("format") == 1 else content)


def encode_manifest(manifest: Manifest) -> bytes:
    """The manifest's file."""
    content = json.loads(json.dumps({"format": FORMAT, **manifest}))  # as a reader will see it: keys become strings
    return json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode() + b"\n"


def files_of(manifest: Manifest) -> Iterator[File]:
    """Every data file that the manifest names."""
    for parts in (manifest["parts"], *(segment["parts"] for segment in manifest["segments"])):
        for part in parts.values():
            yield from part["files"].values()


def _checksum(content: dict[str, Any]) -> str:
    # Of the content and not the text, so that a tool that changes line ends or indentation does no harm.
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
