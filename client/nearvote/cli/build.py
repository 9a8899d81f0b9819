"""`nearvote build`."""

from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from nearvote.cli import options
from nearvote.cli.messages import tell
from nearvote.cli.printing import print_lines


def build(
    data: options.Data,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to store the index in.")],
    metric: Annotated[
        options.Metric | None, Option(help="The distance.  [default: l2; cosine for an encoder or if learned]")
    ] = None,
    kind: Annotated[
        options.Kind | None, Option(help="The search engine.  [default: auto, the faster exact one]")
    ] = None,
    normalize: Annotated[
        options.Normalize | None, Option(help="Per coordinate.  [default: center; none for cosine]")
    ] = None,
    features: Annotated[
        str, Option(metavar="NAME", help="pixels, gradients or an encoder. auto gives photographs an encoder.")
    ] = "auto",
    learn: options.Learn = None,
    preparing: options.Preparing,
    voting: options.Voting,
    recall: options.Recall = None,
    reject: options.Reject = None,
    nlist: Annotated[int | None, Option(metavar="N", help="Cells, for ivf.  [default: from the data]")] = None,
    tune: Annotated[
        bool, Option("--tune", help="Cross-validate whichever of k, metric and weights is not given.")
    ] = False,
    shards: Annotated[int | None, Option(min=1, metavar="N", help="Build in N parts, streaming the data.")] = None,
    ray: options.Ray = None,
    limit: options.Limit = None,
    reading: options.Reading,
    force: options.Force = False,
    threads: options.Threads = None,
) -> None:
    """Build an index from labelled images."""
    if ray and not shards:
        raise BadParameter("Ray builds shards, so give --shards too.", param_hint="--ray")
    if ray and tune:
        raise BadParameter("tuning runs on one machine. Run `nearvote tune --limit N` first.", param_hint="--ray")
    from nearvote import index
    from nearvote.datasets import load
    from nearvote.evaluation import summaries

    chosen: dict[str, Any] = {
        **{"metric": metric, "kind": kind, "normalize": normalize, "features": features, **preparing.given()},
        **{"recall": recall, "reject": reject, "nlist": nlist, "learn": learn, "shards": shards, **voting.given()},
    }
    index.parse_build(chosen | {"weights": None} if tune else chosen)  # tuning finds a metric that suits the weights
    index.check_destination(out, force)
    train = load(data, limit=limit, mmap=bool(shards), threads=threads, **reading.given())
    chosen["threads"] = threads
    if ray:
        from nearvote.cluster import build_on_ray

        info = build_on_ray(out, ray, train, force=force, **chosen)
    elif shards and not tune:
        info = index.build_stored(out, train, force=force, **chosen)
    else:
        if tune:
            built, tuning = index.build_tuned(train, **chosen)
            tell(summaries.winner(tuning))
        else:
            built = index.Index.build(train, **chosen)
        built.save(out, force=force)
        info = built.info()
    print_lines(f"Built {out}: {summaries.contents(info)}.")
