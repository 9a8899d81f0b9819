"""`nearvote add`, `remove` and `set`. Each holds the index's lock, and saves all of its change or none."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from nearvote.cli import options
from nearvote.cli.printing import print_lines

if TYPE_CHECKING:
    from nearvote.index import Index


def add(
    folder: options.Folder,
    data: Annotated[list[str], Argument(metavar="DATA...", help=options.DATA_HELP + " With --label, pictures.")],
    *,
    label: Annotated[str | None, Option(metavar="LABEL", help="Give these pictures or folders this label.")] = None,
    limit: options.Limit = None,
    reading: options.Reading,
    threads: options.Threads = None,
) -> None:
    """Add references to an index, of old or new classes."""
    if label is None and len(data) > 1:
        raise BadParameter("give one data set, or else pictures and their --label.", param_hint="DATA")
    if label is not None and (limit or reading.given()):
        raise BadParameter("it takes pictures as they are, with no option for reading data.", param_hint="--label")
    from nearvote.contract import DatasetError
    from nearvote.datasets import load
    from nearvote.evaluation.sources import labelled_pictures
    from nearvote.evaluation.tables import counted, some
    from nearvote.index import Index

    with Index.edit(folder, threads=threads) as index:
        before = index.info()
        if label is None:
            try:
                new = load(data[0], like=before, limit=limit, threads=threads, **reading.given())
            except DatasetError as error:
                raise DatasetError(f"{error}\nIf these are pictures of one class, name it with --label.") from None
        else:
            new = labelled_pictures(before, data, label)
        last_id = index.add(new).max()
        added = len(index) - before.count
        classes = sorted(set(index.classes.tolist()) - set(before.classes))
    ids = f", with ids {last_id - added + 1} to {last_id}" if added > 1 else f", with id {last_id}" if added else ""
    print_lines(
        f"Added {counted(added, 'reference')}{ids}."
        + (f" It already held {len(new) - added:,}." if added < len(new) else "")
        + (f" New {'class' if len(classes) == 1 else 'classes'}: {some(classes)}." if classes else "")
        + f" {folder} now holds {len(index):,}."
    )


def remove(
    folder: options.Folder,
    references: Annotated[list[str], Argument(metavar="ID...", help="The references' ids or names.")],
    *,
    by: Annotated[Literal["id", "name"] | None, Option(help="What a number is, where names are numbers too.")] = None,
    threads: options.Threads = None,
) -> None:
    """Remove references from an index, by id or name."""
    from nearvote.evaluation.tables import counted
    from nearvote.index import Index

    with Index.edit(folder, threads=threads) as index:
        removed = index.remove(_ids_and_names(index, references, by))
    print_lines(f"Removed {counted(len(removed), 'reference')}. {folder} now holds {len(index):,}.")


def set_defaults(
    folder: options.Folder,
    *,
    voting: options.Voting,
    recall: options.Recall = None,
    reject: options.Reject = None,
    threads: options.Threads = None,
) -> None:
    """Change an index's stored defaults."""
    if not voting.given() and recall is None and reject is None:
        raise BadParameter("give something to set, such as --k 7 or --recall 0.99.")
    from nearvote.evaluation import summaries
    from nearvote.index import Index

    with Index.edit(folder, threads=threads) as index:
        index.set(recall=recall, reject=reject, **voting.given())
    print_lines(f"{folder} now votes with {summaries.defaults(index.info())}.")


def _ids_and_names(index: "Index", words: list[str], by: str | None) -> list[int | str]:
    numbers = set() if by == "name" else {word for word in words if word.isascii() and word.isdecimal()}
    if by == "id" and (others := set(words) - numbers):
        raise BadParameter(f"{min(others)!r} is no id.", param_hint="ID")
    names = index.names_of(index.ids) if numbers and not by else None
    if names is not None:
        for reference, name in zip(index.ids.tolist(), names.tolist(), strict=True):
            if name in numbers and name != str(reference):
                raise BadParameter(
                    f"{name} is the name of the reference with id {reference}. Say --by id or --by name.",
                    param_hint="ID",
                )
    return [int(word) if word in numbers else word for word in words]
