"""From a path to the one reading that accounts for all of it. Where two would, or none does, the error names them."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn, cast

from nearvote.contract import Array, DatasetError, InvalidInputError, NotFoundError
from nearvote.datasets import archives
from nearvote.datasets.downloads import PUBLISHED, download
from nearvote.datasets.files import Tree, file_names, is_picture, outermost, paths, prefix
from nearvote.datasets.inventory import Inventory
from nearvote.datasets.naming import name_and_split, split_called
from nearvote.datasets.readers import READERS, folders
from nearvote.datasets.source import Listing, Opener, Options, Source, reading, some
from nearvote.datasets.tables.columns import one_to_one
from nearvote.datasets.tables.formats import SURE, suffix, tables
from nearvote.datasets.tables.opening import TableSplit
from nearvote.datasets.tables.paths import Gallery

_FEWEST_NUMBERS = 8  # beside class folders, a table with fewer describes the classes


def discover(source: str | os.PathLike[str], options: Options) -> Source:
    """The data set at a path or, if there is no such path, the published one of that name."""
    path = Path(source).expanduser()
    with reading(path):
        if isinstance(source, str) and source in PUBLISHED and not path.exists():
            path = download(source)
        if source != "" and path.is_dir():
            return _divided(_in_folder(Tree(path), options), bool(split_called(path.name)))
        found = [one for find in READERS for one in find(Listing(path, [path]))] if path.is_file() else []
        if not found and (archive := archives.around(path)):
            return archives.read(archive, path, partial(discover, options=options))
        if source == "" or not path.exists():
            raise NotFoundError(
                f"There is no file or folder {str(source)!r}. By name there are {', '.join(PUBLISHED)}."
            )
        return _divided(_only(path, found) if found else _in_file(path, options), True)


def _in_file(path: Path, options: Options) -> Source:
    if not path.is_file():
        raise DatasetError(f"{path} is neither a regular file nor a folder.")
    if is_picture(path.name):
        raise _unlabelled(path)
    gallery = Gallery(options.root or path.parent)
    ((split, table),) = tables([path], options)[0].items()
    splits: dict[str, Opener] = {split: (own := TableSplit(table, gallery))}
    stem, said = name_and_split(path.name)
    if said != "train" or not own.pictures:
        return Source(path, splits)
    # train.txt stands for val.txt and test.txt too.
    twins = [name for name in file_names(path.parent) if name != path.name and name_and_split(name)[0] == stem]
    found, divided = tables([path, *map(path.with_name, twins)], options)[0], own.parts()
    others = {name: TableSplit(twin, gallery) for name, twin in found.items() if name not in divided}
    return _labelled(Source(path, {**others, **splits}))


def _in_folder(tree: Tree, options: Options) -> Source:
    """Weigh the files of arrays, the tables and the class folders against each other."""
    held = Inventory(tree, options)
    classes, count = (folders.find(tree, options) if tree.pictures else None) or (None, 0)
    if classes and options.label_from and not options.selected:
        return _accounted(held, classes)
    if options.root or not tree.pictures:
        sure = [one for one in held.tables if suffix(_tables(one)[0].table.path) in SURE]
        data = held.arrays + list(filter(_holds_data, sure)) or list(filter(_holds_data, held.tables))
        return _accounted(held, _only(tree.root, data or sure))
    if count == 1 and (held.files or held.sidecars or folders.masks(tree)) and not _is_known(classes, options):
        classes = None  # a lone folder beside other files is only where the pictures are kept
    lists = [one for one in held.tables if _lists_pictures(one, held, bool(classes))]
    data = held.arrays + [one for one in held.tables if one not in lists and _holds_data(one, bool(classes))]
    if not classes or (lists + data and options.selected) or (lists and "label_column" in options.remembered):
        return _accounted(held, _by_file(held, lists, data))
    if data and classes.path != tree.root:
        return _only(tree.root, [*data, classes])
    settled = {table.table.path for one in lists + data for table in _tables(one)}
    rivals = [one.path for one in data] + [one.path for one in lists if not _agrees(one, classes, options)]
    rivals += [file for file in held.label_files if file not in settled]
    if not rivals or ("label_from" in options.remembered and _is_known(classes, options)):
        return _accounted(held, classes)
    # Raised on opening, since the splits are plain all the same.
    return classes._replace(splits=dict.fromkeys(classes.splits, partial(_contested, classes, rivals)))


def _by_file(held: Inventory, lists: list[Source], data: list[Source]) -> Source:
    """The one file, or set of files by split, that labels the pictures or holds the images itself."""
    root = held.tree.root
    lists = [_labelled(one) for one in lists if any(len(table.table.outline) != 1 for table in _tables(one))]
    if len(lists + data) != 1 and (signs := held.sidecars or [root / prefix(one) for one in folders.masks(held.tree)]):
        raise DatasetError(
            f"{root} has a file of annotations for each picture, such as {signs[0]}. That is a layout for detection "
            "or segmentation, as YOLO's and VOC's are, and not for classifying. Put the pictures in class folders."
        )
    if not lists + data:
        raise _unlabelled(root, held.files)
    listed = {id(one): {path for table in _tables(one) for path in table.listed} for one in lists}
    # A list of class names by number only seems to list 0.jpg and 1.jpg, which another table labels with the rest.
    subsets = [one for one in lists if any(listed[id(one)] < other for other in listed.values())]
    lists = [one for one in lists if one not in subsets or not all(table.lists_by_number for table in _tables(one))]
    chosen = _only(root, lists + data)
    read = listed.get(id(chosen), set())
    unlisted = [path for path in paths(held.tree.pictures) if path not in read]
    return chosen._replace(left_out={f"not listed in {chosen.path.name}": outermost(unlisted, read)})


def _tables(source: Source) -> list[TableSplit]:
    return [opener for opener in source.splits.values() if isinstance(opener, TableSplit)]


def _holds_data(source: Source, beside_classes: bool = False) -> bool:
    """Whether a table could hold images. One that can't be read could, if its suffix is a table's."""
    table = _tables(source)[0].table
    if not (kinds := [column.kind for column in table.outline]):
        return suffix(table.path) in SURE and not beside_classes
    fewest = _FEWEST_NUMBERS if beside_classes else 2
    return kinds.count("number") >= fewest or not {"path", "vector", "encoded"}.isdisjoint(kinds)


def _lists_pictures(source: Source, held: Inventory, beside_classes: bool) -> bool:
    """Whether a table names pictures or, if it can't be read, seems to."""
    try:
        # Any table may count from 0, so beside class folders numbers are ids only if each has its one picture.
        named = (one for one in _tables(source) if one.pictures)
        return any(not (beside_classes and one.lists_by_number) or one.listed for one in named)
    except InvalidInputError:
        return _tables(source)[0].table.path in held.label_files


def _labelled(source: Source) -> Source:
    """Less the splits that name their pictures without the labels."""
    found = dict(zip(source.splits, _tables(source), strict=True))
    first = found.get("train", _tables(source)[0])
    kept: dict[str, Opener] = {name: one for name, one in found.items() if one is first or one.has_labels_of(first)}
    return source._replace(splits=kept)


def _agrees(table: Source, classes: Source, options: Options) -> bool:
    """Whether a table only repeats the folders: each picture that it lists has the same split and class in both."""
    try:
        for split, opener in _divided(table).splits.items():
            ours, theirs = classes.splits[split](options), opener(options)
            by_name = dict(zip(cast(Array, ours.names).tolist(), ours.labels.tolist(), strict=True))
            homes, labels = [by_name[name] for name in cast(Array, theirs.names)], [*map(str, theirs.labels.tolist())]
            if not one_to_one(homes, labels) or not (homes == labels or all(map(str.isdecimal, labels))):
                return False
    except (InvalidInputError, KeyError):
        return False
    return True


def _is_known(classes: Source | None, options: Options) -> bool:
    """Whether the folders name any of an index's classes, by themselves or through its class names."""
    known = options.classes | set(options.remembered.get("class_names", ()))
    return bool(classes and known and not known.isdisjoint(min(classes.splits.items())[1](options).labels.tolist()))


def _contested(classes: Source, rivals: list[Path], options: Options) -> NoReturn:
    try:
        min(classes.splits.items())[1](options)
        how = "For the folders' names, pass --label-from top."
    except DatasetError as error:
        how = str(error)
    raise DatasetError(
        f"The labels in {classes.path} could come from its folders or from {some(rivals)}. "
        f"Pass the table or file that holds them, as CSV if it is a spreadsheet. {how}"
    )


def _only(path: Path, found: list[Source]) -> Source:
    if not found:
        packed = some(name for name in file_names(path) if archives.is_archive(name))
        usual = "Expected a folder of pictures for each class, or IDX, CIFAR, .npz, .npy, CSV, JSON or Parquet files."
        advice = f"Pass one of its archives, or unpack them: {packed}." if packed else usual
        raise DatasetError(f"Found no data set in {path}. {advice}")
    if len(found) > 1:
        listed = some((one.path for one in found), 10)
        raise DatasetError(f"{path} holds {len(found):,} data sets: {listed}. Pass one of them.")
    return found[0]


def _accounted(held: Inventory, source: Source) -> Source:
    """The source, with the tables and archives beside it that it does not use, and what the walk passed over."""
    read = {file for one in _tables(source) for file in one.table.files}
    found = [table.table.path for one in held.tables for table in _tables(one)]
    found += [file for file in held.files if archives.is_archive(file.name)]
    return source._replace(
        unused=[file.relative_to(held.tree.root).as_posix() for file in found if file not in read],
        left_out={**source.left_out, "not a file, or read by another name": held.tree.passed},
    )


def _divided(source: Source, is_named_alone: bool = False) -> Source:
    """The source, with each table that holds several splits giving way to those."""
    splits: dict[str, Opener] = {}
    for named, opener in source.splits.items():
        split = "train" if is_named_alone and len(source.splits) == 1 else named  # it is all there is
        parts = (opener.parts() if isinstance(opener, TableSplit) else {}) or {split: opener}
        if twice := splits.keys() & parts.keys():
            raise DatasetError(
                f"Both a column and the files' names divide {source.path} into splits, and two tables hold "
                f"{min(twice)} rows. Pass one of the tables, or remove the column."
            )
        splits |= parts
    return source._replace(splits=splits)


def _unlabelled(path: Path, files: Sequence[Path] = ()) -> DatasetError:
    tried = f" None can be read from {some(file.name for file in files)}." if files else ""
    return DatasetError(
        f"{path} has pictures but no labels.{tried} Put them in a folder for each class, or list them in a CSV "
        "file. If a folder such as images really is a class, pass --label-from top."
    )
