"""What a folder holds besides pictures: data sets of arrays, tables, and other files that could label the pictures."""

import re
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path

from nearvote.datasets.files import Tree, is_picture, open_bytes, prefix
from nearvote.datasets.naming import foremost, name_and_split, words
from nearvote.datasets.readers import READERS
from nearvote.datasets.source import Listing, Opener, Options, Source
from nearvote.datasets.tables.formats import POSSIBLE, suffix, tables
from nearvote.datasets.tables.opening import TableSplit
from nearvote.datasets.tables.paths import Gallery

_OPAQUE = (".xlsx", ".xls", ".ods", ".mat")  # these may hold labels, and can't be looked into
_NO_LABELS = {"readme", "license", "licence", "submission"}  # a sample submission's are made up
_DOCUMENTS = (".md", ".pdf", ".html", ".py", ".ipynb")
_LABELS = {"label", "labels", "annotation", "annotations"}
_TOKEN = re.compile(r"[\w.-]+")


class Inventory:
    """`sidecars` describe one picture each, and `files` are all the others that could matter."""

    def __init__(self, tree: Tree, options: Options) -> None:
        self.tree = tree
        self.files: list[Path] = []
        self.sidecars: list[Path] = []
        gallery = Gallery(options.root) if options.root else Gallery(tree.root, tree)
        class_list = Path(options.class_names.title).absolute() if options.class_names else None
        arrays, listed = [], []
        for folder, names in tree.others.items():
            path, start = tree.root.joinpath(*folder), len(self.files)
            listing = Listing(path, [path / name for name in names])
            arrays += [(path, one) for find in READERS for one in find(listing)]
            for file in listing.files:
                if suffix(file) in (".txt", ".xml", ".json") and file.stem in self._stems:
                    self.sidecars.append(file)
                elif _NO_LABELS.isdisjoint(words(file.name)) and suffix(file) not in _DOCUMENTS:
                    self.files += [] if class_list and class_list == file.absolute() else [file]
            if not (possible := [file for file in self.files[start:] if suffix(file) in POSSIBLE]):
                continue
            top = prefix(folder[: next((at for at, name in enumerate(folder) if name_and_split(name)[1]), None)])
            for found in tables(possible, options):
                splits: dict[str, Opener] = {split: TableSplit(table, gallery, top) for split, table in found.items()}
                listed.append((path, Source(foremost({split: table.path for split, table in found.items()}), splits)))
        self.arrays, self.tables = self._joined(arrays), self._joined(listed)

    @cached_property
    def _stems(self) -> set[str]:
        return {name.rpartition(".")[0] for names in self.tree.pictures.values() for name in names}

    @cached_property
    def label_files(self) -> list[Path]:
        """In any format: the files that name a picture, and those that speak of labels but name no folder."""
        last_words = {stem.rpartition(" ")[2] for stem in self._stems} if self.files else set()
        return [file for file in self.files if self._could_label(file, last_words)]

    def _could_label(self, file: Path, last_words: set[str]) -> bool:
        is_called_so = not _LABELS.isdisjoint(words(file.name))
        if not is_called_so and suffix(file) not in (*POSSIBLE, ".xml", ".yaml", ".yml"):
            return suffix(file) in _OPAQUE
        with open_bytes(file) as opened:
            head = opened.read(1 << 16).replace(b"\0", b"").decode(errors="replace")
        if any(is_picture(name) and name.rpartition(".")[0] in last_words for name in _TOKEN.findall(head)):
            return True
        is_called_so |= suffix(file) != ".txt" and not _LABELS.isdisjoint(words(head.partition("\n")[0][:200]))
        is_called_so |= bool(name_and_split(file.name)[1]) and suffix(file) in POSSIBLE
        # A list of the class folders' names labels nothing anew.
        folders = [folder[-1] for folder in self.tree.pictures if folder and not folder[-1].isdecimal()]
        return is_called_so and sum(name in head for name in set(folders[:64])) < 2

    def _joined(self, found: list[tuple[Path, Source]]) -> list[Source]:
        """Make one data set of `train/rows.csv` and `test/rows.csv`."""
        if all(folder == self.tree.root for folder, _ in found):
            return [one for _, one in found]
        groups: defaultdict[object, list[tuple[str | None, Source]]] = defaultdict(list)
        counts = Counter(folder for folder, _ in found)
        for folder, one in found:
            names = [name_and_split(name) for name in folder.relative_to(self.tree.root).parts]
            if len(one.splits) == 1 and (split := next((split for _, split in reversed(names) if split), None)):
                own = name_and_split(one.path.name)[0] if counts[folder] > 1 else ()
                groups[*(rest for rest, _ in names), own].append((split, one))
            else:  # alone in a folder it is named by that, which brings its other splits along
                groups[id(one)].append((None, one._replace(path=folder) if names and counts[folder] == 1 else one))
        sources = []
        for group in groups.values():
            splits = {split: min(one.splits.items())[1] for split, one in group if split}
            sources += [Source(group[0][1].path, splits)] if len(splits) == len(group) else [one for _, one in group]
        return sources
