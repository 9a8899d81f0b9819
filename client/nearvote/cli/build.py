"""`nearvote build`, `rebuild` and `compact`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from nearvote.cli import options
from nearvote.cli.groups import Group
from nearvote.cli.messages import tell
from nearvote.cli.printing import print_lines


@dataclass
class Shaping(Group):
    """What an index compares, and how it searches."""

    features: Annotated[
        str | None,
        Option(metavar="NAME", help="pixels, gradients or an encoder.  [default: auto, an encoder for photographs]"),
    ] = None
    metric: Annotated[
        options.Metric | None, Option(help="The distance.  [default: l2; cosine for an encoder or if learned]")
    ] = None
    kind: Annotated[options.Kind | None, Option(help="The search engine.  [default: auto, the faster exact one]")] = (
        None
    )
    normalize: Annotated[
        options.Normalize | None, Option(help="Per coordinate.  [default: center; none for cosine]")
    ] = None
    learn: options.Learn = None
    recall: options.Recall = None
    reject: options.Reject = None
    nlist: Annotated[int | None, Option(metavar="N", help="Cells, for ivf.  [default: from the data]")] = None
    shards: Annotated[int | None, Option(min=1, metavar="N", help="Build in N parts, streaming the data.")] = None


def build(
    data: Annotated[str | None, Argument(metavar="DATA", help=options.DATA_HELP)] = None,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to store the index in.")],
    shaping: Shaping,
    preparing: options.Preparing,
    voting: options.Voting,
    keep_pictures: Annotated[
        bool, Option("--keep-pictures", help="Store each picture too, so that `rebuild` can change the features.")
    ] = False,
    empty: Annotated[bool, Option("--empty", help="Start without DATA. `add` teaches the index later.")] = False,
    tune: Annotated[
        bool, Option("--tune", help="Cross-validate whichever of k, metric and weights is not given.")
    ] = False,
    ray: options.Ray = None,
    limit: options.Limit = None,
    reading: options.Reading,
    force: options.Force = False,
    threads: options.Threads = None,
) -> None:
    """Build an index from labelled images."""
    if empty == (data is not None) or (empty and (tune or limit or reading.given())):
        raise BadParameter("give DATA, or else --empty and no option for reading data.", param_hint="DATA")
    if ray and not shaping.shards:
        raise BadParameter("Ray builds shards, so give --shards too.", param_hint="--ray")
    if ray and tune:
        raise BadParameter("tuning runs on one machine. Run `nearvote tune --limit N` first.", param_hint="--ray")
    from nearvote import index
    from nearvote.datasets import load
    from nearvote.evaluation import summaries

    chosen: dict[str, Any] = {**shaping.given(), **preparing.given(), **voting.given(), "keep_pictures": keep_pictures}
    index.parse_build(chosen | {"weights": None} if tune else chosen)  # tuning finds a metric that suits the weights
    index.check_destination(out, force)
    train: Any = (
        [] if data is None else load(data, limit=limit, mmap=bool(shaping.shards), threads=threads, **reading.given())
    )
    if ray:
        from nearvote.cluster import build_on_ray

        info = build_on_ray(out, ray, train, force=force, threads=threads, **chosen)
    elif tune:
        built, tuning = index.build_tuned(train, threads=threads, **chosen)
        tell(summaries.winner(tuning))
        built.save(out, force=force)
        info = built.info()
    else:
        info = index.build_stored(out, train, force=force, threads=threads, **chosen)
    print_lines(f"Built {out}: {summaries.contents(info)}.")


def rebuild(
    folder: options.Folder,
    *,
    shaping: Shaping,
    preparing: options.Preparing,
    voting: options.Voting,
    threads: options.Threads = None,
) -> None:
    """Build an index again from its kept pictures, with other features or options."""
    from nearvote import index
    from nearvote.evaluation import summaries

    info = index.rebuild(folder, threads=threads, **shaping.given(), **preparing.given(), **voting.given())
    print_lines(f"Rebuilt {folder}: {summaries.contents(info)}.")


def compact(folder: options.Folder, *, threads: options.Threads = None) -> None:
    """Merge what was added, and erase from the disk what was removed."""
    from nearvote.evaluation import summaries
    from nearvote.index import Index

    with Index.open(folder, writable=True, threads=threads, mmap=True) as index:
        index.compact()
        print_lines(f"Compacted {folder}: {summaries.contents(index.info())}.")
