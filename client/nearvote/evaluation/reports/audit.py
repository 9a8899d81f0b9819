"""The page for an audit."""

import os
from typing import Any

from nearvote.datasets import Dataset
from nearvote.evaluation import summaries
from nearvote.evaluation.reports.gallery import Card, Gallery, Tile
from nearvote.evaluation.reports.page import NEIGHBORS_SHOWN, thumbnail, write_page
from nearvote.evaluation.tables import counted, figure
from nearvote.index import Audit, Index
from nearvote.runtime import step

_NOTES = (
    "Each reference stands beside its nearest others, which vote for another label."
    " The most doubtful come first; further down, most are only hard images.",
    "The framed reference is the oldest of its group. Look before you remove a near copy, or one with another label.",
    "Each test image stands beside the reference that it repeats. Such images make a score look better than it is.",
)


def write_audit_report(
    audit: Audit,
    index: Index,
    path: str | os.PathLike[str],
    *,
    test: Dataset | None = None,
    data: str | os.PathLike[str] | None = None,
    top: int = summaries.TOP,
    **reading: Any,
) -> None:
    """Write the page, with the first `top` findings of each kind.

    `test` is the set that was audited for leaks. An index that keeps no pixels gets its pictures from `data`, which
    `load` reads with `reading`.
    """
    suspects, groups, leaks = audit.suspects[:top], audit.duplicates[:top], (audit.leaks or ())[:top]
    ids = [
        *(reference for suspect in suspects for reference in (suspect.id, *suspect.neighbors[:NEIGHBORS_SHOWN])),
        *(reference for group in groups for reference in group.ids[: NEIGHBORS_SHOWN + 1]),
        *(leak.id for leak in leaks),
    ]
    with step("Writing the report"):
        gallery = Gallery(index, data, reading)
        stored_names = index.names_of(ids)
        names = dict(zip(ids, [None] * len(ids) if stored_names is None else stored_names, strict=True))
        labels = dict(zip(ids, index.labels_of(ids), strict=True))
        pictures = {reference: thumbnail(image) for reference, image in gallery.references(names).items()}
        tiles = {key: Tile(pictures.get(key), labels[key], f"id {key}", names[key]) for key in ids}

        def test_tile(row: int) -> Tile:
            if test is None:
                return Tile(None, "test", f"row {row}")
            return Tile(thumbnail(gallery.upright(test.images[row : row + 1])[0]), test.labels[row], f"test row {row}")

        cards = (
            [
                Card(
                    f"{suspect.label}, or rather {suspect.suggested}?",
                    _joined(f"score {suspect.score:.2f}", suspect.name),
                    tiles[suspect.id],
                    [tiles[other] for other in suspect.neighbors[:NEIGHBORS_SHOWN]],
                )
                for suspect in suspects
            ],
            [
                Card(
                    counted(len(group.ids), "exact copy", "exact copies" if group.exact else "near copies"),
                    _joined(
                        "the labels differ" if len(set(group.labels)) > 1 else None,
                        None if group.exact else f"distance {figure(group.distance)}",
                        names[group.ids[0]],
                    ),
                    tiles[group.ids[0]],
                    [tiles[other] for other in group.ids[1 : NEIGHBORS_SHOWN + 1]],
                )
                for group in groups
            ],
            [
                Card(
                    "Exact copy" if leak.exact else "Near copy",
                    _joined(None if leak.exact else f"distance {figure(leak.distance)}", leak.name),
                    test_tile(leak.position),
                    [tiles[leak.id]],
                )
                for leak in leaks
            ],
        )
        stats = [(audit.count, "references"), (len(audit.suspects), "doubtful labels")]
        stats.append((len(summaries.removable(audit, "duplicates")), "surplus exact copies"))
        if audit.leaks is not None:
            stats.append((len(audit.leaks), "leaked test images"))
        write_page(
            path,
            "audit.html",
            stats=[(f"{count:,}", caption) for count, caption in stats],
            unpictured=gallery.holds_images and len(pictures) < len(names),
            sections=list(zip(summaries.audit_headings(audit, top), _NOTES, cards, strict=False)),
        )


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))
