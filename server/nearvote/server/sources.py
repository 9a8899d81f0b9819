"""What there is to serve: indexes, their folders, and folders of such folders."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from nearvote.contract import InvalidInputError
from nearvote.index import MANIFEST, Index, stored_version

Source: TypeAlias = Index | str | os.PathLike[str]


class Sources:
    """A folder that is no index, but holds some, stands for all that it holds at any time, each under its own name."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        if not sources:
            raise InvalidInputError("There is no index to serve.")
        self.named: dict[str, Index | Path] = {}
        self._parents: list[Path] = []
        for name, source in sources.items():
            if not isinstance(source, Index) and not _is_index(Path(source)) and _children(Path(source)):
                self._parents.append(Path(source))
                continue
            if not _is_name(name):
                raise InvalidInputError(f"{name!r} can't be an index's name. Give 1 to 200 characters without a slash.")
            if not isinstance(source, Index):
                stored_version(source)  # a wrong path fails before anything listens or loads
            self.named[name] = source if isinstance(source, Index) else Path(source)
        names = [*self.named, *(name for parent in self._parents for name in _children(parent))]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InvalidInputError(f"Two indexes are named {twice!r}. Tell them apart with NAME=DIR.")
        self._found: dict[str, Path] = {}

    @property
    def are_stored(self) -> bool:
        """Whether all of them are folders, which another process can open."""
        return not any(isinstance(source, Index) for source in self.named.values())

    def present(self) -> dict[str, Index | Path]:
        """Every index by name. One that was found keeps its name for as long as its folder is there."""
        self._found = {name: folder for name, folder in self._found.items() if not _is_gone(folder)}
        for parent in self._parents:
            self._found |= {name: folder for name, folder in _children(parent).items() if name not in self._found}
        return self.named | {name: folder for name, folder in self._found.items() if name not in self.named}


def _children(parent: Path) -> dict[str, Path]:
    with suppress(OSError):
        visible = (path for path in sorted(parent.iterdir()) if _is_name(path.name) and not path.name.startswith("."))
        return {path.name: path for path in visible if _is_index(path)}
    return {}


def _is_index(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST)  # noqa: PTH110 - which, unlike Path's, takes a locked folder for none


def _is_gone(folder: Path) -> bool:
    """A mount that fails for a moment has not removed it."""
    with suppress(OSError):
        return folder.name not in os.listdir(folder.parent)  # noqa: PTH208
    return False


def _is_name(name: str) -> bool:
    return bool(re.fullmatch(r"[^/]{1,200}", name)) and name.isprintable()
