"""An encoder index's rivals: the same data built at other efforts. Recall is no lever where encoding is the cost."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, get_args

from nearvote.contract import Effort, IndexInfo, InvalidInputError
from nearvote.datasets import Dataset, load
from nearvote.evaluation.sources import Source
from nearvote.evaluation.tables import command_line
from nearvote.evaluation.targets import Target

_log = logging.getLogger("nearvote")

_UNASKED: tuple[Effort, ...] = ("fast", "balanced")  # `best` may take a larger model, and many times as long
_MOST_UNASKED = 10_000  # references


def is_encoder(info: IndexInfo) -> bool:
    """Whether the features come from a neural network."""
    return info.features not in ("pixels", "gradients")


def other_efforts(targets: Sequence[Target], source: Source, asked: Sequence[Effort] | None) -> Iterator[Target]:
    """Build, in memory, each effort that no target has, from the data's training split.

    Unless efforts were `asked` for, only the cheap ones are built, and only for a lone index of that very split.
    """
    from nearvote.features import default_encoder
    from nearvote.index import Index

    infos = [info for info in (target.classifier.info() for target in targets) if is_encoder(info)]
    is_built_apart = not isinstance(source.data, Dataset) and source.split != "train"
    if asked is None and not (is_built_apart and len(targets) == len(infos) == 1 and infos[0].count <= _MOST_UNASKED):
        return
    if not infos or isinstance(source.data, Dataset) or not is_built_apart:
        raise InvalidInputError("effort needs an index with an encoder, and data with a training and a test split.")
    if unknown := set(asked or ()) - set(get_args(Effort)):
        raise InvalidInputError(f"effort must be among {', '.join(get_args(Effort))}, not {min(map(repr, unknown))}.")
    info, present = infos[0], {info.effort for info in infos}
    if info.features.startswith("local/"):  # that name is no path, and on the Hub it would be somebody else's model
        if asked is None:
            return
        raise InvalidInputError("For a model in a local folder, build each effort yourself and evaluate them together.")
    train = load(source.data, **{**info.choices, **source.reading})
    if asked is None and (info.effort in (None, "plain") or len(train) != info.count):
        return
    for effort in dict.fromkeys(effort for effort in asked or _UNASKED if effort not in present):
        _log.info("Building the training split at effort %s, to compare.", effort)
        features = default_encoder(effort) if info.features == default_encoder(info.effort) else info.features
        options: dict[str, Any] = {
            "features": features,
            "effort": effort,
            "learn": info.learned,
            "k": min(info.k, info.count),
        }
        options |= {"metric": info.metric, "weights": info.weights, "balance": info.balance or None}
        command = command_line("build", source.data, out="DIR", **options)
        yield Target(f"effort {effort}", Index.build(train, threads=train.threads, **options), command=command)
