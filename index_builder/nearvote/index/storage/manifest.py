"""The manifest: the one file that says what an index is, and whose replacement commits a write."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypeAlias, TypedDict, cast

import xxhash

from nearvote.contract import InvalidInputError, Kind, Metric, Normalize, NotFoundError, UnsupportedError
from nearvote.index.storage.files import File, damaged, file_errors

MANIFEST = "nearvote.json"
FORMAT = 1

Location: TypeAlias = str | os.PathLike[str]


class Part(TypedDict):
    """Something stored as settings and arrays: the catalog, the normalisation or a shard."""

    settings: dict[str, Any]
    files: dict[str, File]


class Shard(Part):
    """One searcher."""

    kind: Kind
    count: int


class Manifest(TypedDict):
    """Everything but the arrays. On disk it also has `format` and `checksum`."""

    version: str
    metric: Metric
    normalize: Normalize
    defaults: dict[str, Any]
    rejection: dict[str, Any]
    intake: dict[str, Any]
    catalog: Part
    space: Part
    shards: list[Shard]
    fitted: NotRequired[dict[str, Part]]  # the evidence for confidence, and any learned metric


def as_folder(path: Location) -> Path:
    """A user's path to an index."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise InvalidInputError(f"An index's location is the path of a folder, not {path!r:.60}.")
    return Path(path).expanduser()


def stored_version(path: Location) -> str:
    """The version that the folder holds now. Reads the manifest alone."""
    return read_manifest(as_folder(path))["version"]


def read_manifest(folder: Path) -> Manifest:
    """Read and verify the manifest."""
    path = folder / MANIFEST
    with file_errors("read", path):
        try:
            text = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError) as error:
            why = "it is a file, and an index is a folder" if folder.is_file() else "there is no such folder"
            if folder.is_dir():
                why = f"it holds no {MANIFEST}. `nearvote build DATA --out FOLDER` makes an index"
            raise NotFoundError(f"There is no index at {folder}: {why}.") from error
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
    del content["format"]
    return cast(Manifest, content)


def encode_manifest(manifest: Manifest) -> bytes:
    """The manifest's file."""
    content = json.loads(json.dumps({"format": FORMAT, **manifest}))  # as a reader will see it: keys become strings
    return json.dumps({**content, "checksum": _checksum(content)}, indent=1).encode() + b"\n"


def files_of(manifest: Manifest) -> Iterator[File]:
    """Every data file that the manifest names."""
    for part in (manifest["catalog"], manifest["space"], *manifest["shards"], *manifest.get("fitted", {}).values()):
        yield from part["files"].values()


def size_of(manifest: Manifest) -> int:
    """The bytes of all data files."""
    return sum(file["bytes"] for file in files_of(manifest))


def _checksum(content: dict[str, Any]) -> str:
    # Of the content and not the text, so that a tool that changes line ends or indentation does no harm.
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
