"""A table of any format -> one split, or several where a column or the pictures' folders divide its rows."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nearvote.contract import Array, DatasetError, InvalidInputError, text_array
from nearvote.datasets import labels as label_rules
from nearvote.datasets.arrays import as_bytes_if_pixels, take
from nearvote.datasets.files import file_names, is_picture, pictures_at, printable
from nearvote.datasets.naming import is_no_class, name_and_split, split_called, split_of
from nearvote.datasets.source import Opener, Options, Split, reading, some
from nearvote.datasets.tables.columns import assign_roles, picture_column, selected
from nearvote.datasets.tables.paths import Gallery
from nearvote.datasets.tables.table import Cells, Column, Table

_SPLIT_HEADERS = {"split", "datasplit", "partition", "istrain", "istraining", "istest", "isval", "isvalid"}
_POSSIBLE_HEADERS = {"set", "dataset", "subset", "usage", "phase"}  # these may mean other things, so the values decide


class TableSplit:
    """Opens all of a table's rows. The names of its pictures start below `top`, a folder of the gallery."""

    def __init__(self, table: Table, gallery: Gallery, top: str = "") -> None:
        self.table, self.gallery, self.top = table, gallery, top

    @cached_property
    def pictures(self) -> Column | None:
        """The column that names pictures."""
        with reading(self.table.path):
            column = picture_column(self.table, self.table.options, self.gallery.holds)
            # Where every cell is text, only the pictures can tell that the first row is no header.
            in_doubt = column and column.kind != "path" and self.table.options.header is None
            if in_doubt and column and column.header and self.gallery.holds([column.header]):
                self.table = type(self.table)(self.table.files, replace(self.table.options, header=False))
                column = picture_column(self.table, self.table.options, self.gallery.holds)
            return column

    @property
    def lists_by_number(self) -> bool:
        """Whether it names no picture but by a number, as any table that counts its rows may seem to."""
        return not self.pictures or self.pictures.kind == "number"

    @cached_property
    def listed(self) -> list[str]:
        """The pictures' paths from the gallery."""
        if not (column := self.pictures):
            return []
        with reading(self.table.path):
            cells = self._required(column, self.table.read([column])[0][0])
            return self.gallery.locate(self.table.path, list(map(str, cells)))

    @cached_property
    def _marks(self) -> tuple[Column | None, list[str]]:
        """The column of splits if there is one, and each row's split."""
        labels = selected(self.table, self.table.options, "label_column")
        for column in self.table.columns:
            key = "" if (column.header or "0")[-1].isdecimal() else column.key  # which spares a thousand pixels
            headed = key in _SPLIT_HEADERS or (key in _POSSIBLE_HEADERS and split_of(column.sample))
            if headed or (column.kind == "text" and not column.says_label and all(map(split_called, column.sample))):
                cells = list(map(str, self.table.read([column])[0][0]))
                splits = {cell: name_and_split(cell)[1] or "" for cell in cells}
                if all(splits.values()) and (headed or (len(splits) > 1 and column not in labels)):
                    return column, [splits[cell] for cell in cells]
                if headed:
                    raise DatasetError(
                        f"In {self.table.path}, {column} seems to give each row's split, but holds "
                        f"{min(splits, key=splits.__getitem__)!r:.40}. Write train, val or test there, or rename it."
                    )
        if name_and_split(self.table.path.name)[1]:
            return None, []
        folders = [path.removeprefix(self.top).rpartition("/")[0] for path in self.listed]
        splits = {folder: next(filter(None, map(split_called, folder.split("/"))), "") for folder in set(folders)}
        return None, [splits[folder] for folder in folders] if all(splits.values()) else []

    def has_labels_of(self, training: "TableSplit") -> bool:
        """Whether it has the training split's label columns, as a competition's test.csv does not."""
        labels: list[Column] = []
        with suppress(InvalidInputError):  # it is raised when that split is opened
            pictures = training.pictures
            labels = assign_roles(training.table, self.table.options, pictures, training._marks[0]).labels
            self.pictures  # noqa: B018 - settles the header
        wanted, own = ({one.key or one.position for one in columns} for columns in (labels, self.table.outline))
        return bool(own & wanted if wanted else own)  # of one-hot columns, it may lack some

    def parts(self) -> dict[str, Opener]:
        """The splits that the table holds, if it holds several."""
        with reading(self.table.path):
            self.pictures  # noqa: B018 - settles the header
            present = set(self._marks[1])
        return {split: partial(self._part, split) for split in present} if len(present) > 1 else {}

    def _part(self, split: str, options: Options) -> Split:
        whole, rows = self(options), np.flatnonzero(np.array(self._marks[1]) == split)
        return whole._replace(
            labels=whole.labels[rows],
            fetch=lambda wanted: whole.fetch(rows[wanted]),
            names=None if whole.names is None else whole.names[rows],
            attributes={name: values[rows] for name, values in whole.attributes.items()},
            groups=None if whole.groups is None else whole.groups[rows],
        )

    def __call__(self, options: Options) -> Split:
        pictures, table = self.pictures, self.table
        with reading(table.path):
            content, label, name, coordinates = assign_roles(table, options, pictures, self._marks[0])
            kept, groups = selected(table, options, "attribute_columns"), selected(table, options, "group_column")
            wanted = list(dict.fromkeys([*label, *([name] if name else []), *kept, *groups]))
            found, values = table.read(wanted, [] if pictures or content[0].kind == "encoded" else content)
            cells = dict(zip(wanted, found, strict=True))
            labels = self._labels(label, cells, options)
            names = list(map(str, cells[name])) if name else []
            if name and "name_column" in options.selected:
                self._required(name, names)
            elif not all(names) or len(set(names)) < len(names):
                names = []  # the column was only a guess
            roles = {"label_column": label[: len(label) == 1], "attribute_columns": kept, "group_column": groups}
            roles["image_column"] = [pictures] if pictures and pictures.header else []
            roles |= {option: selected(table, options, option) for option in options.selected}
            used = {*wanted, *content, self._marks[0]}
            unused = [str(column) for column in table.columns if column not in used and column.header != ""]
            split = Split(
                labels,
                partial(take, as_bytes_if_pixels(values)),
                np.array(names, object) if names else None,
                from_text=table.is_text or len(label) != 1,
                columns=coordinates,
                attributes={one.header or str(one.position): label_rules.attribute(cells[one]) for one in kept},
                groups=label_rules.attribute(self._required(groups[0], cells[groups[0]])) if groups else None,
                choices=_choices(roles, options, bool(label)),
                origin=f"{some(label) or 'the folders in the paths'} of {table.path.name}",
                unused=[*table.notes, *unused],
            )
            if content[0].kind == "encoded":
                return table.encoded(content[0], split)
            return self._with_pictures(split) if pictures else split

    def _labels(self, columns: list[Column], cells: dict[Column, Cells], options: Options) -> Array:
        if not columns:
            folders = [path.removeprefix(self.top).split("/")[:-1] for path in printable(self.listed)]
            folders = [[name for name in folder if not is_no_class(name)] for folder in folders]
            folders = [folder[bool(folder and split_called(folder[0])) :] for folder in folders]
            labels = [label_rules.of_folder(folder, options.label_from) for folder in folders]
        elif len(columns) > 1:
            hot = np.array([self._required(column, cells[column]) for column in columns], float)
            if (wrong := np.flatnonzero(hot.sum(axis=0) != 1)).size:
                raise DatasetError(
                    f"{self.table.place(wrong[0])}, {hot[:, wrong[0]].sum():.0f} of {some(columns)} are set, but an "
                    "image has one class. For one of them as yes or no, give it with --label-column."
                )
            labels = [str(columns[at].header) for at in hot.argmax(axis=0).tolist()]
        else:
            labels = cells[columns[0]]
        if not self._required(columns[0] if columns else "the picture's folder", labels):
            raise DatasetError(f"{self.table.path} has 0 rows of data.")
        if not isinstance(labels[0], str):
            return np.array(labels)
        label_rules.check_typed(self.table.path, labels)
        return text_array(labels)

    def _required(self, column: object, cells: Cells) -> Cells:
        if "" in cells:
            raise DatasetError(f"{self.table.place(cells.index(''))}, {column} is empty.")
        return cells

    def _with_pictures(self, split: Split) -> Split:
        listed, folder = set(self.listed), self.gallery.folder
        if len(listed) < len(self.listed):
            path, count = Counter(self.listed).most_common(1)[0]
            raise DatasetError(
                f"{self.table.path} lists {path!r} {count:,} times. A picture has one label here: "
                "a table of boxes or of tags is not for classifying."
            )
        folders = set() if self.gallery.is_whole else {path[: path.rfind("/") + 1] for path in listed}
        near = [one + name for one in folders if (folder / one).is_dir() for name in file_names(folder / one)]
        unlisted = sorted(repr(path) for path in near if path not in listed and is_picture(path))
        names = printable([path.removeprefix(self.top) for path in self.listed])
        return split._replace(
            fetch=partial(pictures_at, folder, self.listed),
            names=np.array(names, object) if split.names is None else split.names,
            unused=[*split.unused, *[f"pictures that it does not list ({some(unlisted, 3)})"] * bool(unlisted)],
        )


def _choices(roles: dict[str, list[Column]], options: Options, has_labels: bool) -> dict[str, Any]:
    choices: dict[str, Any] = {"header": options.header, "label_from": None if has_labels else options.label_from}
    for option, columns in roles.items():
        selectors = [column.header or column.position for column in columns]
        choices[option] = selectors[0] if len(selectors) == 1 and option != "attribute_columns" else selectors
    return {option: value for option, value in choices.items() if value not in (None, [])}
