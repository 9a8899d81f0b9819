"""The jobs through Python."""

import copy
import importlib.util
import itertools
from functools import partial

import numpy as np
from sklearn import neighbors

from benchmarks import features, photos
from benchmarks.everything.bench import INPUTS, KINDS, SHAPES, SIZES, Bench, Job, Race
from benchmarks.everything.rivals import CHANGED, SINGLES, Step, plots, thumbnails
from benchmarks.rates import distances_to, recall_of
from benchmarks.tuning import fit_predict
from nearvote.contract import Classifier
from nearvote.estimator import KNeighborsClassifier
from nearvote.evaluation import evaluate, reports
from nearvote.features import DEFAULT_ENCODER, create_extractor
from nearvote.index import Index, audit, tune
from nearvote.runtime import cpu_budget

RECALL = 0.9
TUNED_KS = (1, 3, 5, 10)
_AUDIT_K = 21
_IMAGES = (*SIZES, "224")
_SEARCHED = tuple(name for name in INPUTS if name != "1000-classes")
_VOTED = tuple(name for name in INPUTS if name != "k=200")  # for jobs that choose their own k


def build(kind: str, bench: Bench) -> Race:
    return Race(partial(bench.keeping, kind, partial(bench.build, kind)), [bench.rivals.build(kind)])


def save(kind: str, bench: Bench) -> Race:
    index, numbers = bench.index(kind), itertools.count()  # a folder that holds the files already gets none
    return Race(lambda: index.save(bench.folder / f"{kind}-{next(numbers)}"), [bench.rivals.save(kind)])


def open_stored(kind: str, bench: Bench) -> Race:
    return Race(partial(Index.open, bench.stored(kind)), [bench.rivals.open(kind)])


def add(kind: str, bench: Bench) -> Race:
    index, new = copy.copy(bench.index(kind)), bench.test
    return Race(partial(index.add, new.images[:CHANGED], new.labels[:CHANGED]), [bench.rivals.add(kind)])


def remove(kind: str, bench: Bench) -> Race:
    index = copy.copy(bench.index(kind))
    return Race(lambda: index.remove(index.ids[:CHANGED]), [bench.rivals.remove(kind)])


def checked(classifier: Classifier, bench: Bench, recall: float = 1) -> Classifier:
    """The classifier, once its first answers have proved as near as the peer's."""
    references, queries = bench.train.images, bench.test.images[:200]
    ours, theirs = classifier.search(queries, recall=recall).ids, bench.rivals.neighbors[: len(queries)]
    found, exact = (distances_to(references, queries, ids, "l2") for ids in (ours, theirs))
    if (reached := recall_of(found, np.sort(exact))) < (1 if recall == 1 else recall - 0.1):
        raise SystemExit(f"Asked for a recall of {recall}, and got {reached:.3f}.")
    return classifier


def search(kind: str, bench: Bench) -> Race:
    index = checked(bench.index(kind), bench)
    return Race(partial(index.search, bench.test.images, recall=1), [bench.rivals.search()])


def approximate(kind: str, bench: Bench) -> Race:
    index = checked(bench.index(kind), bench, RECALL)
    return Race(partial(index.search, bench.test.images, recall=RECALL), [bench.rivals.approximate(RECALL)])


def singly(classifier: Classifier, bench: Bench) -> None:
    for query in bench.test.images[:SINGLES]:
        classifier.classify(query)


def classify_singly(kind: str, bench: Bench) -> Race:
    return Race(partial(singly, bench.index(kind), bench), [bench.rivals.singles()])


def vote(bench: Bench) -> Race:
    index = bench.index()
    return Race(partial(index.vote, index.search(bench.test.images), index.resolve()), [bench.rivals.vote()])


def classify(bench: Bench) -> Race:
    theirs = Step("scikit-learn predict", partial(bench.rivals.model.predict, bench.rivals.queries))
    return Race(partial(bench.index().classify, bench.test.images), [theirs])


def estimator(bench: Bench) -> Race:
    arrays = bench.rivals.references, bench.train.labels, bench.rivals.queries
    theirs = partial(fit_predict, neighbors.KNeighborsClassifier(bench.k, n_jobs=-1), *arrays)
    return Race(partial(fit_predict, KNeighborsClassifier(bench.k), *arrays), [Step("scikit-learn", theirs)])


def pixels(bench: Bench) -> Race:
    images = bench.train.images
    theirs = Step("NumPy astype", partial(images.astype, np.float32))
    return Race(partial(bench.index().prepare, images), [theirs])


def gradients(bench: Bench) -> Race:
    images, extractor = bench.train.images, create_extractor("gradients")
    few = images[: 2**18 // images[0].size + 1]
    extractor(few, 1)
    theirs = Step("scikit-image hog", partial(features.hogs, few, **features.our_grid(few)), len(images) / len(few))
    return Race(partial(extractor, images, cpu_budget()), [theirs])


def encoder(bench: Bench) -> Race:
    images, extractor = bench.train.images[:8], create_extractor(DEFAULT_ENCODER)
    extractor(images[:1], cpu_budget())
    loop = photos.plain_loop()
    loop(1, images[:1])
    return Race(partial(extractor, images, cpu_budget()), [Step("transformers", partial(loop, 4, images))])


def tuned(bench: Bench) -> object:
    return tune(bench.train.images, bench.train.labels, k=TUNED_KS)


def tuning(bench: Bench) -> Race:
    return Race(partial(bench.keeping, "tuning", partial(tuned, bench)), tuning_floor(bench))


def tuning_floor(bench: Bench) -> list[Step]:
    return [bench.rivals.self_search(max(TUNED_KS))]


def auditing(bench: Bench) -> Race:
    return Race(partial(bench.keeping, "audit", partial(audit, bench.index())), audit_floor(bench))


def audit_floor(bench: Bench) -> list[Step]:
    return [bench.rivals.self_search(_AUDIT_K)]


def evaluated(bench: Bench) -> object:
    return evaluate({"index": bench.index()}, bench.test)


def evaluation(bench: Bench) -> Race:
    bench.index()
    return Race(partial(bench.keeping, "evaluation", partial(evaluated, bench)), evaluation_floor(bench))


def evaluation_floor(bench: Bench) -> list[Step]:
    """One batch for accuracy, and each query alone for latency."""
    return [bench.rivals.search(), bench.rivals.vote(), bench.rivals.singles(len(bench.test))]


def evaluation_report(bench: Bench) -> Race:
    result = bench.made("evaluation", partial(evaluated, bench))
    floor = [plots(2), thumbnails(bench.train.images, 75)]
    return Race(partial(reports.write_evaluation_report, result, bench.folder / "page.html"), floor)


def tuning_report(bench: Bench) -> Race:
    result = bench.made("tuning", partial(tuned, bench))
    return Race(partial(reports.write_tuning_report, result, bench.folder / "page.html"), [plots(1)])


def audit_report(bench: Bench) -> Race:
    result = bench.made("audit", partial(audit, bench.index()))
    write = partial(reports.write_audit_report, result, bench.index(), bench.folder / "page.html")
    return Race(write, [thumbnails(bench.train.images, 120)])


_STORING = {"build": build, "save": save, "open": open_stored, "add": add, "remove": remove}
JOBS = [
    Job("build auto", partial(build, "auto"), SHAPES),
    *(Job(f"{name} {kind}", partial(job, kind), SHAPES) for kind in KINDS[1:] for name, job in _STORING.items()),
    *(Job(f"search {kind}", partial(search, kind), _SEARCHED) for kind in KINDS),
    *(Job(f"search {kind} recall={RECALL}", partial(approximate, kind), _SEARCHED) for kind in ("ivf", "sieve")),
    *(Job(f"classify {kind} singly", partial(classify_singly, kind)) for kind in ("auto", "flat")),
    Job("vote", vote),
    Job("classify", classify),
    Job("estimator", estimator),
    Job("features pixels", pixels, _IMAGES),
    Job("features gradients", gradients, _IMAGES),
    Job("features encoder", encoder, ["224"] if importlib.util.find_spec("transformers") else []),
    Job("tune", tuning, _VOTED),
    Job("audit", auditing, _VOTED),
    Job("evaluate", evaluation),
    Job("report evaluation", evaluation_report, (*_IMAGES, "1000-classes")),
    Job("report tuning", tuning_report, ["usual"]),
    Job("report audit", audit_report, (*_IMAGES, "1000-classes")),
]
