"""Where the pictures that a table lists lie."""

import math
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from nearvote.contract import DatasetError
from nearvote.datasets.files import Tree, paths
from nearvote.datasets.naming import name_and_split, split_of
from nearvote.datasets.readers.folders import masks

_PROBES = 8
_DEPTH = 3  # of the folder that a path starts from: enough for images/train/cat, and no crawl through a home folder


class Gallery:
    """The pictures below a folder. A cell names one by the end of its path, with or without the suffix."""

    def __init__(self, folder: Path, tree: Tree | None = None) -> None:
        self.folder, self._tree, self._reach = folder, tree, math.inf if tree else 0
        self.is_whole = bool(tree)  # then the source's reader accounts for the pictures that no table lists
        self._tails: dict[int, dict[str, list[tuple[str, str]]]] = {}

    def holds(self, cells: Sequence[str]) -> bool:
        """Whether most of these cells name pictures."""
        return 2 * sum(bool(self._matches(_clean(cell), "")) for cell in cells) > len(cells)

    def locate(self, table: Path, cells: Sequence[str]) -> list[str]:
        """Each picture's path from this folder, or its absolute path if it lies elsewhere."""
        home = f"{table.parent.relative_to(self.folder).as_posix()}/" if self.folder in table.parents[1:] else ""
        cells = list(map(_clean, cells))
        probes = cells[:: len(cells) // _PROBES + 1]
        start = home
        if not all((self.folder / home / cell).is_file() for cell in probes):
            if chosen := self._search(table, home, set(cells)):
                return [chosen.get(cell, home + cell) for cell in cells]
            # People also list pictures from where their script ran.
            starts = (home, self.folder.resolve().parent.as_posix(), Path.cwd().as_posix())
            found = [start for start in starts if any(os.path.isfile(self.folder / start / cell) for cell in probes)]  # noqa: PTH113
            if not found:
                raise DatasetError(
                    f"{table} lists pictures, but no picture {cells[0]!r} lies in {self.folder} or the folders there. "
                    "Give the folder that its paths start from with --root."
                )
            start = found[0]
        inside = f"{self.folder.resolve().as_posix()}/"
        return [posixpath.normpath(posixpath.join(start, cell)).removeprefix(inside) for cell in cells]

    def _search(self, table: Path, home: str, cells: set[str]) -> dict[str, str]:
        """A folder that holds them all outranks several. Of train/1.png and test/1.png, train.csv means the first."""
        split = name_and_split(table.name)[1] or split_of(home.split("/"))
        found = {cell: matches for cell in cells if (matches := self._matches(cell, home))}
        counts = Counter(start for matches in found.values() for start in dict(matches))
        splits = {start: split_of(start.split("/")) for start in counts}
        starts = [
            start for start in counts if not split or split not in splits.values() or splits[start] in (None, split)
        ]
        whole = [start for start in starts if counts[start] == len(found)]
        own = [start for start in whole if splits[start] == (split or "train")]
        allowed = {home} if home in whole else set(own or whole or starts)
        chosen: dict[str, str] = {}
        for cell, matches in sorted(found.items()):
            if len(places := [path for start, path in matches if start in allowed]) > 1:
                raise DatasetError(
                    f"In {table}, {cell!r} could be {places[0]} or {places[1]}. Give the pictures' folder with --root."
                )
            chosen |= dict.fromkeys([cell], places[0]) if places else {}
        return chosen

    def _matches(self, cell: str, home: str) -> list[tuple[str, str]]:
        """The pictures that a cell could name, each with the folder that the cell would start from."""
        parts = [part for part in cell.split("/") if part not in ("", ".")][-32:]
        for dropped in range(len(parts)):  # a path from another machine starts with folders that are not here
            matches = self._ending(len(parts) - dropped).get("/".join(parts[dropped:]), [])
            if matches := [match for match in matches if match[0] in ("", home)] if dropped else matches:
                return matches
        return []

    def _ending(self, length: int) -> dict[str, list[tuple[str, str]]]:
        if length not in self._tails:
            tails = self._tails[length] = defaultdict(list)
            if not self._tree or length > self._reach:
                self._tree, self._reach = Tree(self.folder, _DEPTH + length - 1), length
            masked = set(masks(self._tree))
            for path in paths({one: names for one, names in self._tree.pictures.items() if one not in masked}):
                if len(parts := path.rsplit("/", length)) >= length:
                    tail = "/".join(parts[-length:])
                    for spelling in (tail, tail.rpartition(".")[0]):
                        tails[spelling].append((path[: -len(tail)], path))
        return self._tails[length]


def _clean(cell: str) -> str:
    return cell.replace("\\", "/").replace("/?d=", "/")  # the latter is how Label Studio lists local files
