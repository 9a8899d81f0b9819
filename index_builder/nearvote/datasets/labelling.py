"""Opening one split so that it means what the training split means, and saying what was read."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nearvote.contract import Array, DatasetError, is_text, text_array
from nearvote.datasets import labels as label_rules
from nearvote.datasets.class_names import ClassNames
from nearvote.datasets.source import Options, Source, Split, some

_log = logging.getLogger("nearvote")


def open_split(found: Source, split: str, options: Options, as_text: bool | None) -> Split:
    """The split, with its labels in their final form. `as_text` is whether an index's are text, if there is one."""
    opener = found.splits[split]
    if split == "train" or "train" not in found.splits:
        return _labelled(opener(options), found, options, as_text)
    own = None
    with suppress(DatasetError):  # the training split may settle it, and if not it is raised below
        own = opener(options)
    if own and not options.class_names and (as_text is not None or not (own.from_text or own.choices or own.columns)):
        return _labelled(own, found, options, as_text)
    training = open_split(found, "train", options, as_text)
    follows = replace(
        options, remembered={**options.remembered, **training.choices}, columns=options.columns or training.columns
    )
    if options.class_names:
        follows = replace(follows, class_names=ClassNames(training.choices["class_names"]))
    theirs = training.choices.get("label_column")
    if not own and theirs is not None:  # so that the error for a split without labels names their column
        follows = replace(follows, selected={**options.selected, "label_column": [theirs]})
    if not own or own.choices != training.choices or own.columns != training.columns:
        own = opener(follows)
    ours = own.choices.get("label_column")
    if isinstance(ours, str) and isinstance(theirs, str) and ours.casefold() != theirs.casefold():
        raise DatasetError(f"The {split} split of {found.path} has no column {theirs!r}, which holds the labels.")
    # Among the classes 1, 2 and A, the label 1 is text, also in a test split that lacks A.
    return _labelled(own, found, follows, is_text(training.labels) if as_text is None else as_text)


def _labelled(opened: Split, found: Source, options: Options, as_text: bool | None) -> Split:
    if opened.labels.shape[:1] == (0,):
        raise DatasetError(f"{found.path} holds 0 images.")
    if opened.from_text:
        labels = label_rules.from_text(opened.labels, keep_text=bool(as_text))
    else:
        labels = label_rules.from_array(opened.labels)
    given, remembered = options.class_names, options.remembered.get("class_names", {})
    distinct = set(labels.tolist()) if given or remembered or is_text(labels) else set()
    written = set(map(str, distinct))
    label_rules.check_lengths(written, found.path)
    if not given and not written.isdisjoint(remembered) and not written <= set(remembered.values()):
        given = ClassNames(remembered, "The index's list of class names")
    if not given:
        return opened._replace(labels=labels)
    names = given.resolve(written)
    label_rules.check_lengths(names.values(), given.title)
    return opened._replace(
        labels=label_rules.from_text(text_array([names[str(label)] for label in labels.tolist()]), keep_text=True),
        choices={**opened.choices, "class_names": names},
        origin=f"{opened.origin}, with the names in {given.title}" if options.class_names else opened.origin,
    )


def report(source: object, found: Source, split: str, opened: Split, labels: Array) -> None:
    """One line on what was read, and a warning that names whatever could be a picture and was not."""
    left_out = {why: names for why, names in found.left_out.items() if names}
    for why, names in left_out.items():
        _log.warning("Left out %s: %s.", some(map(repr, names)), why)
    if not _log.isEnabledFor(logging.INFO):
        return
    classes = sorted(set(labels.tolist())) if is_text(labels) else np.unique(labels).tolist()
    unused = [*opened.unused, *found.unused]
    _log.info(
        "Read %s from %s: %s, labelled by %s.%s%s",
        f"{len(labels):,} image{'s' * (len(labels) != 1)}",
        f"the {split} split of {source}" if len(found.splits) > 1 else source,
        f"{len(classes):,} class{'es' * (len(classes) != 1)} ({some((f'{one!r:.40}' for one in classes), 3)})",
        opened.origin,
        f" Left out {some((repr(name) for names in left_out.values() for name in names), 3)}." if left_out else "",
        f" Not using {some(unused, 8)}." if unused else "",
    )
