"""From a path to the one reading that accounts for all of it. Where two would, or none does, the error names them."""

import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NoReturn

from nearvote.contract import DatasetError, InvalidInputError, NotFoundError
from nearvote.datasets import archives
from nearvote.datasets.downloads import PUBLISHED, download
from nearvote.datasets.files import Tree, file_names, is_picture, open_bytes, paths, prefix
from nearvote.datasets.naming import SPLITS, name_and_split, split_called, words
from nearvote.datasets.readers import READERS, folders
from nearvote.datasets.source import Listing, Opener, Options, Source, reading, some
from nearvote.datasets.tables.formats import POSSIBLE, SURE, suffix, tables
from nearvote.datasets.tables.opening import TableSplit
from nearvote.datasets.tables.paths import Gallery

_OPAQUE = (".xlsx", ".xls", ".ods", ".mat")  # these may hold labels, and can't be looked into
_NO_LABELS = {"readme", "license", "licence", "submission"}  # a competition's sample submission has made-up ones


def discover(source: str | os.PathLike[str], options: Options) -> Source:
    """The data set at a path or, if there is no such path, the published one of that name."""
    path = Path(source).expanduser()
    with reading(path):
        if isinstance(source, str) and source in PUBLISHED and not path.exists():
            path = download(source)
        found = [one for find in READERS for one in find(Listing(path, [path]))] if path.is_file() else []
        if not found and (archive := archives.around(path)):
            return archives.read(archive, path, partial(discover, options=options))
        if source == "" or not path.exists():
            raise NotFoundError(
                f"There is no file or folder {str(source)!r}. By name there are {', '.join(PUBLISHED)}."
            )
        one = (
            _only(path, found)
            if found
            else _in_folder(Tree(path), options)
            if path.is_dir()
            else _in_file(path, options)
        )
        if len(one.splits) == 1 and (path.is_file() or split_called(path.name)):
            one = one._replace(splits={"train": min(one.splits.items())[1]})  # whatever its name, it is all there is
        return _divided(one)


def _in_file(path: Path, options: Options) -> Source:
    if is_picture(path.name) or not path.is_file():
        raise DatasetError(_why_none(path, path.is_file()))
    gallery = Gallery(options.root or path.parent)
    ((split, table),) = tables([path], options)[0].items()
    splits: dict[str, Opener] = {split: (own := TableSplit(table, gallery))}
    if name_and_split(path.name)[1] == "train" and own.pictures:  # train.txt stands for val.txt and test.txt too
        files = [path.with_name(name) for name in file_names(path.parent)]
        twins = [file for file in files if name_and_split(file.name)[0] == name_and_split(path.name)[0]]
        for name, twin in tables([path, *(file for file in twins if file != path)], options)[0].items():
            if name != "train" and name not in own.parts() and _is_alike(TableSplit(twin, gallery), own):
                splits[name] = TableSplit(twin, gallery)
    return Source(path, splits)


def _is_alike(one: TableSplit, other: TableSplit) -> bool:
    try:
        return (
            bool(one.pictures)
            and len({frozenset(c.header or c.position for c in t.table.columns) for t in (one, other)}) == 1
        )
    except InvalidInputError:
        return False


def _in_folder(tree: Tree, options: Options) -> Source:
    """Weigh the files of arrays, the tables and the class folders against each other."""
    arrays, sheets, notes = _candidates(tree, options)
    classes, count = folders.find(tree, options) or (None, 0)
    if classes and options.label_from and not options.selected:
        return _accounted(tree, classes)
    if options.root or not tree.pictures:
        sure = [one for one in sheets if suffix(one.path) in SURE]
        data = arrays + [one for one in sure if _holds_data(one, 2)] or [one for one in sheets if _holds_data(one, 2)]
        return _accounted(tree, _only(tree.root, data or sure))
    rivals = [one for one in sheets if _lists_pictures(one, count > 1)]
    lists = [one for one in map(_labelled, rivals) if one.splits]
    data = arrays + [one for one in sheets if one not in rivals and _holds_data(one, 8 if classes else 2)]
    opaque = [name for name in notes if name.lower().endswith(_OPAQUE)]
    if count == 1 and (data or sheets or notes) and not _is_known(classes, options):
        classes = None  # a lone folder beside other files is only where the pictures are kept
    by_table = options.selected or (lists and "label_column" in options.remembered)
    if classes and not (by_table and lists + data):
        doubts = [*(one.path for one in data + rivals if one in data or not _agrees(one, classes, options)), *opaque]
        if not doubts or ("label_from" in options.remembered and _is_known(classes, options)):
            return _accounted(tree, classes)
        if data and classes.path != tree.root:
            return _only(tree.root, [*data, classes])
        # Raised on opening, since `splits` is asked without the options that decide.
        return classes._replace(splits=dict.fromkeys(classes.splits, partial(_contested, classes, doubts)))
    if len(lists + data) != 1 and (len(notes) * 2 >= len(paths(tree.pictures)) > 0 or folders.masks(tree)):
        sign = (notes or [prefix(folders.masks(tree)[0])])[-1]
        raise DatasetError(
            f"{tree.root} has a file of annotations for each picture, such as {sign}. That is a layout for detection "
            "or segmentation, as YOLO's and VOC's are, and not for classifying. Put the pictures in class folders."
        )
    if not lists + data:
        raise DatasetError(_why_none(tree.root, True, [one.path.name for one in sheets] + notes))
    listed = {path for one in lists for table in _tables(one) for path in table.listed}
    chosen = _only(tree.root, lists + data)
    unlisted = [path for path in paths(tree.pictures) if path not in listed]
    return _accounted(tree, chosen._replace(left_out={f"not listed in {chosen.path.name}": unlisted}))


def _candidates(tree: Tree, options: Options) -> tuple[list[Source], list[Source], list[str]]:
    """The data sets of arrays, the tables, and the files that describe one picture each or can't be looked into."""
    gallery = Gallery(options.root) if options.root else Gallery(tree.root, tree)
    stems = {name.rpartition(".")[0] for names in tree.pictures.values() for name in names} if tree.others else set()
    arrays, sheets, notes = [], [], []
    for folder, listing in zip(tree.others, tree.listings(), strict=True):
        arrays += [(listing.path, one) for find in READERS for one in find(listing)]
        files = []
        for file in listing.files:
            if suffix(file) in _OPAQUE or (file.stem in stems and suffix(file) in (".txt", ".xml", ".json")):
                notes.append(prefix(folder) + file.name)
            elif suffix(file) in POSSIBLE and _NO_LABELS.isdisjoint(words(file.name)):
                files.append(file)
        top = prefix(folder[: next((at for at, name in enumerate(folder) if name_and_split(name)[1]), None)])
        for found in tables(files, options):
            splits: dict[str, Opener] = {split: TableSplit(table, gallery, top) for split, table in found.items()}
            sheets.append((listing.path, Source(found[min(found, key=SPLITS.index)].path, splits)))
    return _joined(tree.root, arrays), _joined(tree.root, sheets), notes


def _joined(root: Path, found: list[tuple[Path, Source]]) -> list[Source]:
    """Make one data set of `train/rows.csv` and `test/rows.csv`. One alone in a folder is named by that folder."""
    groups: defaultdict[object, list[tuple[str | None, Source]]] = defaultdict(list)
    crowds = [folder for folder, _ in found]
    for folder, one in found:
        names = [name_and_split(name) for name in folder.relative_to(root).parts]
        split = next((split for _, split in reversed(names) if split), None) if len(one.splits) == 1 else None
        alone = crowds.count(folder) == 1 if split or len(one.splits) > 1 else False
        key = tuple(rest for rest, _ in names), None if alone else name_and_split(one.path.name)[0]
        groups[key if split else id(one)].append(
            (split, one._replace(path=folder) if alone and folder != root and not split else one)
        )
    sources = []
    for group in groups.values():
        splits = {split: min(one.splits.items())[1] for split, one in group if split}
        sources += [Source(group[0][1].path, splits)] if len(splits) == len(group) else [one for _, one in group]
    return sources


def _tables(source: Source) -> list[TableSplit]:
    return [opener for opener in source.splits.values() if isinstance(opener, TableSplit)]


def _holds_data(source: Source, numbers: int) -> bool:
    """Whether a table could hold images. One that can't be read could, if its suffix is a table's."""
    try:
        kinds = [column.kind for column in _tables(source)[0].table.columns]
    except InvalidInputError:
        return suffix(_tables(source)[0].table.path) in SURE and numbers < 8
    return kinds.count("number") >= numbers or not {"path", "vector", "encoded"}.isdisjoint(kinds)


def _lists_pictures(source: Source, beside_classes: bool) -> bool:
    """Whether a table names pictures. One that can't be read does if their suffixes show in it."""
    try:
        # Any table may count from 0, so beside class folders numbers are ids only if each has its one picture.
        return any(
            one.pictures and (not beside_classes or one.pictures.kind != "number" or one.listed)
            for one in _tables(source)
        )
    except InvalidInputError:
        with open_bytes(_tables(source)[0].table.path) as file:
            return any(
                is_picture(end.decode()) for end in re.findall(rb"\.\w{3,4}\b", file.read(1 << 16).replace(b"\0", b""))
            )


def _labelled(source: Source) -> Source:
    """Less the splits that only name their pictures, as a competition's test.csv does."""
    try:
        widths = {split: len(one.table.columns) for split, one in zip(source.splits, _tables(source), strict=True)}
    except InvalidInputError:
        return source
    return source._replace(
        splits={s: one for s, one in source.splits.items() if 1 < widths[s] >= widths.get("train", 0)}
    )


def _agrees(table: Source, classes: Source, options: Options) -> bool:
    """Whether a table only repeats the folders: each picture that it lists has the same split and class in both."""
    try:
        for split, opener in _divided(table).splits.items():
            ours, theirs = classes.splits[split](options), opener(options)
            if ours.names is None or theirs.names is None:
                return False
            labels = dict(zip(ours.names.tolist(), ours.labels.tolist(), strict=True))
            pairs = set(
                zip(map(labels.__getitem__, theirs.names.tolist()), map(str, theirs.labels.tolist()), strict=True)
            )
            if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}) or not all(
                folder == label or label.isdecimal() for folder, label in pairs
            ):
                return False
    except (InvalidInputError, KeyError):
        return False
    return True


def _is_known(classes: Source | None, options: Options) -> bool:
    """Whether the folders name any of an index's classes, by themselves or through its class names."""
    known = options.classes | set(options.remembered.get("class_names", ()))
    return bool(classes and known and not known.isdisjoint(min(classes.splits.items())[1](options).labels.tolist()))


def _contested(classes: Source, doubts: list[object], options: Options) -> NoReturn:
    try:
        min(classes.splits.items())[1](options)
        how = "For the folders' names, pass --label-from top."
    except DatasetError as error:
        how = str(error)
    raise DatasetError(
        f"The labels in {classes.path} could come from its folders or from {some(doubts)}. "
        f"Pass the table or file that holds them, as CSV if it is a spreadsheet. {how}"
    )


def _only(path: Path, found: list[Source]) -> Source:
    if not found:
        raise DatasetError(_why_none(path, False, [name for name in file_names(path) if archives.is_archive(name)]))
    if len(found) > 1:
        raise DatasetError(
            f"{path} holds {len(found):,} data sets: {some((one.path for one in found), 10)}. Pass one of them."
        )
    return found[0]


def _accounted(tree: Tree, source: Source) -> Source:
    """The source, with the tables beside it that it does not use, and what the walk passed over."""
    read = {file for one in _tables(source) for file in one.table.files}
    named = {name for names in source.left_out.values() for name in names}
    others = [
        name for name in paths(tree.others) if suffix(Path(name)) in (*POSSIBLE, *_OPAQUE) or archives.is_archive(name)
    ]
    unused = [name for name in others if tree.root / name not in read and name not in named]
    return source._replace(
        unused=unused, left_out={**source.left_out, "not a file, or read by another name": tree.passed}
    )


def _divided(source: Source) -> Source:
    """The source, with each table that holds several splits giving way to those."""
    splits: dict[str, Opener] = {}
    for split, opener in source.splits.items():
        parts = (opener.parts() if isinstance(opener, TableSplit) else {}) or {split: opener}
        if twice := splits.keys() & parts.keys():
            raise DatasetError(
                f"Both a column and the files' names divide {source.path} into splits, and two tables hold "
                f"{min(twice)} rows. Pass one of the tables, or remove the column."
            )
        splits |= parts
    return source._replace(splits=splits)


def _why_none(path: Path, has_pictures: bool, files: list[str] | None = None) -> str:
    if has_pictures:
        tried = f" No row of {some(files)} gives a label to one." if files else ""
        return (
            f"{path} has pictures but no labels.{tried} Put them in a folder for each class, or list them in a CSV "
            "file. If a folder such as images really is a class, pass --label-from top."
        )
    return f"Found no data set in {path}. " + (
        f"Pass one of its archives, or unpack them: {some(files)}."
        if files
        else "Expected a folder of pictures for each class, or IDX, CIFAR, .npz, .npy, CSV, JSON or Parquet files."
    )
