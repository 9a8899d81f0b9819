"""The commands that change an index, in a folder or behind a server. Each makes all of its change or none."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from typer import Argument, BadParameter, Option

from nearvote.cli import options
from nearvote.cli.printing import print_lines

if TYPE_CHECKING:
    from nearvote.contract import IndexInfo, Teachable

By = Annotated[Literal["id", "name"] | None, Option(help="What a number is, where names may be numbers too.")]

_REFERENCES_HELP = "The references' ids or names."


def add(
    target: options.TargetText,
    data: Annotated[list[str], Argument(metavar="DATA...", help=options.DATA_HELP + " With --label, pictures.")],
    *,
    label: Annotated[str | None, Option(metavar="LABEL", help="Give these pictures or folders this label.")] = None,
    attribute: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Give them all this attribute. May be repeated.")
    ] = None,
    limit: options.Limit = None,
    reading: options.Reading,
    access: options.Access,
) -> None:
    """Add references to an index, of old or new classes."""
    if label is None and len(data) > 1:
        raise BadParameter("give one data set, or else pictures and their --label.", param_hint="DATA")
    if label is not None and (limit or reading.given()):
        raise BadParameter("it takes pictures as they are, with no option for reading data.", param_hint="--label")
    pairs = _pairs(attribute or [], "store=oslo", "--attribute")
    attributes = {name: _typed([text])[0] if text else None for name, text in pairs}
    from nearvote.contract import DatasetError
    from nearvote.datasets import load
    from nearvote.evaluation.sources import labelled_pictures
    from nearvote.evaluation.tables import counted, some

    with _changing(target, access) as index:
        before = index.info()
        if label is None:
            try:
                new = load(data[0], like=before, limit=limit, threads=access.threads, **reading.given())
            except DatasetError as error:
                raise DatasetError(f"{error}\nIf these are pictures of one class, name it with --label.") from None
        else:
            new = labelled_pictures(before, data, _label(label, before))
        ids = index.add(new, attributes=attributes)
        after = index.info()
    ids = ids[ids >= before.next_id]
    added = len(set(ids.tolist()))
    span = f", with ids {ids.min()} to {ids.max()}" if added > 1 else f", with id {ids[0]}" if added else ""
    old = set(before.classes)
    classes = [one for one in after.classes if one not in old]
    print_lines(
        f"Added {counted(added, 'reference')}{span}."
        + (f" It already held {len(new) - added:,}." if added < len(new) else "")
        + (f" New {'class' if len(classes) == 1 else 'classes'}: {some(classes)}." if classes else "")
        + f" {target} now holds {after.count:,}."
    )


def remove(
    target: options.TargetText,
    references: Annotated[list[str] | None, Argument(metavar="[ID]...", help=_REFERENCES_HELP)] = None,
    *,
    by: By = None,
    filtering: options.Filtering,
    access: options.Access,
) -> None:
    """Remove references from an index, by id, name, class or attribute."""
    if bool(references) == bool(filtering.classes or filtering.where):
        raise BadParameter("give either ids or names, or else --classes or --where.", param_hint="ID")
    from nearvote.evaluation.tables import counted

    with _changing(target, access) as index:
        listed = _ids_and_names(index, references, by) if references else None
        removed = index.remove(listed, **filtering.resolved(index.info))
        count = index.info().count
    print_lines(f"Removed {counted(len(removed), 'reference')}. {target} now holds {count:,}.")


def relabel(
    target: options.TargetText,
    references: Annotated[list[str], Argument(metavar="ID...", help=_REFERENCES_HELP)],
    *,
    label: Annotated[str, Option("--label", metavar="LABEL", help="Their new label.")],
    by: By = None,
    access: options.Access,
) -> None:
    """Give references another label."""
    from nearvote.evaluation.tables import counted

    with _changing(target, access) as index:
        info = index.info()
        (typed,) = _typed([_label(label, info)], info)
        ids = index.relabel(_ids_and_names(index, references, by), typed)
    print_lines(f"Labelled {counted(len(ids), 'reference')} as {typed}.")


def rename(
    target: options.TargetText,
    names: Annotated[list[str], Argument(metavar="OLD=NEW...", help="Each class and its new name, or just OLD NEW.")],
    *,
    access: options.Access,
) -> None:
    """Rename classes. One that gets the name of another is merged with it."""
    from nearvote.evaluation.tables import counted

    with _changing(target, access) as index:
        before = index.info()
        is_plain = len(names) == 2 and ("=" not in names[0] or names[0] in before.classes)
        pairs = [(names[0], names[1])] if is_plain else _pairs(names, "cta=cat", "OLD=NEW")
        old, new = (_typed([_label(pair[side], before, "OLD=NEW") for pair in pairs], before) for side in (0, 1))
        index.rename(dict(zip(old, new, strict=True)))
        classes = len(index.info().classes)
    print_lines(f"Renamed {counted(len(pairs), 'class', 'classes')}. {target} now has {classes:,}.")


def set_defaults(
    target: options.TargetText,
    *,
    voting: options.Voting,
    recall: options.Recall = None,
    reject: options.Reject = None,
    access: options.Access,
) -> None:
    """Change an index's stored defaults."""
    if not voting.given() and recall is None and reject is None:
        raise BadParameter("give something to set, such as --k 7 or --recall 0.99.")
    from nearvote.evaluation import summaries

    with _changing(target, access) as index:
        index.set(recall=recall, reject=reject, **voting.given())
        info = index.info()
    print_lines(f"{target} now votes with {summaries.defaults(info)}.")


@contextmanager
def _changing(target: str, access: options.Access) -> Iterator["Teachable"]:
    if Path(target).exists():
        from nearvote.index import Index

        with Index.edit(target, threads=access.threads) as index:
            yield index
    else:
        with access.open(target) as served:
            yield cast("Teachable", served.classifier)


def _pairs(words: list[str], example: str, hint: str) -> list[tuple[str, str]]:
    pairs: dict[str, str] = {}
    for word in words:
        name, is_given, value = (part.strip() for part in word.partition("="))
        if not (name and is_given):
            raise BadParameter(
                f"give two things with = between them, such as {example}, not {word!r}.", param_hint=hint
            )
        if pairs.setdefault(name, value) != value:
            raise BadParameter(f"{name!r} is given twice.", param_hint=hint)
    return list(pairs.items())


def _label(text: str, info: "IndexInfo", hint: str = "--label") -> str:
    """Without the spaces around it, as a table's is, unless a class is called just that."""
    if not text.strip():
        raise BadParameter("a label is empty.", param_hint=hint)
    return text if text in info.classes else text.strip()


def _typed(words: list[str], info: "IndexInfo | None" = None) -> list[Any]:
    """Words as a data set's reader would take them: integers if they all are, unless the index's labels are text."""
    from nearvote.contract import text_array
    from nearvote.datasets.labels import from_text

    has_text = info is not None and any(isinstance(label, str) for label in info.classes[:1])
    return list(from_text(text_array(words), keep_text=has_text).tolist())


def _ids_and_names(index: Any, words: list[str], by: str | None) -> list[int | str]:
    numbers = set() if by == "name" else {word for word in words if word.isascii() and word.isdecimal()}
    if by == "id" and (others := set(words) - numbers):
        raise BadParameter(f"{min(others)!r} is no id.", param_hint="ID")
    if numbers and not by:
        if not hasattr(index, "ids_named"):
            raise BadParameter(
                f"on a server, {min(numbers)} could be an id or a name. Say --by id or --by name.", param_hint="ID"
            )
        for name, ids in index.ids_named(sorted(numbers)).items():
            if others := {str(reference) for reference in ids} - {name}:
                raise BadParameter(
                    f"{name} is the name of the reference with id {min(others)}. Say --by id or --by name.",
                    param_hint="ID",
                )
    return [int(word) if word in numbers else word for word in words]
