"""`evaluate`, `tune`, `audit` and `demo`."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np

from nearvote.datasets import SAMPLE, load_sample
from nearvote.index import Index
from tests import oracle
from tests.evaluation.support import plurality


def run_printed(nearvote, line):
    return nearvote(shlex.join(shlex.split(line, comments=True)[1:]))


def test_evaluate_prints_the_brute_force_accuracy(nearvote, sample):
    nearvote(f"build {SAMPLE} --out index --limit 400 --metric l1")
    test = load_sample("test")
    ids, _ = oracle.nearest(sample.images[:400], test.images[:100], 3, "l1")
    correct = (plurality(sample.labels[ids]) == test.labels[:100]).sum()

    line = f"evaluate index --data {SAMPLE} --limit 100 --k 3 --concurrency 2"
    result = json.loads(nearvote(f"{line} --json").out)
    (setting,) = result["settings"]
    assert (result["queries"], setting["correct"], setting["k"]) == (100, correct, 3)
    assert 0 < setting["latency"]["p50_ms"] <= setting["latency"]["p99_ms"]
    out = nearvote(line).out
    assert f" {correct}.0% " in out.splitlines()[1]
    assert "With 2 callers" in out


def test_the_command_that_max_loss_prints_deploys_its_choice(nearvote):
    nearvote(f"build {SAMPLE} --out 'my index' --limit 500 --kind ivf")
    line = f"evaluate 'my index' --data {SAMPLE} --limit 100 --k 3"
    choice = json.loads(nearvote(f"{line} --max-loss 50 --json --report page.html").out)["choice"]
    run_printed(nearvote, choice["command"])
    stored = Index.open("my index").info()
    assert (stored.recall, stored.k) == (choice["chosen"]["setting"]["recall"], 3)
    assert "nearvote set" in Path("page.html").read_text()


def test_tune_prints_json_or_the_command_that_builds_the_winner(nearvote):
    line = f"tune {SAMPLE} --limit 300 --k 1,7 --metric l1,l2 --folds 3 --size 14"
    trials = json.loads(nearvote(f"{line} --json").out)
    assert [sorted(trial) for trial in trials] == [
        ["cautious_accuracy", "features", "fold_accuracy", "k", "learn", "metric", "normalize", "weights"]
    ] * 4
    best = max(trials, key=lambda trial: np.mean(trial["cautious_accuracy"]))

    lines = nearvote(f"{line} --report page.html").out.splitlines()
    assert [line.split()[:2] for line in lines if line.endswith("*")] == [[best["metric"], str(best["k"])]]
    run_printed(nearvote, f"{lines[-1]} --limit 300")
    stored = Index.open("DIR").info()
    assert (stored.k, stored.metric, stored.shape) == (best["k"], best["metric"], (14, 14))
    assert "<svg" in Path("page.html").read_text()


def test_build_tune_keeps_what_is_given_and_stores_the_rest(nearvote):
    trials = json.loads(nearvote(f"tune {SAMPLE} --limit 300 --metric l1 --json").out)
    best = max(
        trials, key=lambda trial: [round(np.mean(trial[name]), 12) for name in ("cautious_accuracy", "fold_accuracy")]
    )
    nearvote(f"build {SAMPLE} --limit 300 --metric l1 --tune --out index")
    stored = Index.open("index").info()
    assert (stored.metric, stored.k, stored.weights) == ("l1", best["k"], best["weights"])


def test_audit_finds_what_was_planted_and_its_ids_feed_remove(nearvote, shop):
    shutil.copy(shop[0], "photos/Bag/copy.png")
    shop[-1].rename("photos/Sneaker/misfiled.png")
    Path("held-out/Bag").mkdir(parents=True)
    shutil.copy(shop[3], "held-out/Bag/leak.png")
    nearvote("build photos --out shop --force")

    found = json.loads(nearvote("audit shop --test held-out --json").out)
    assert (found["suspects"][0]["name"], found["suspects"][0]["suggested"]) == ("Sneaker/misfiled.png", "Trouser")
    assert [leak["name"] for leak in found["leaks"]] == ["Bag/004.png"]
    out = nearvote("audit shop --test held-out --top 1 --report page.html").out
    assert all(name in out for name in ("Sneaker/misfiled.png", "Bag/001.png, Bag/copy.png", "Bag/004.png"))
    assert "data:image/png" in Path("page.html").read_text()

    first = found["suspects"][0]
    assert nearvote("audit shop --ids suspects --top 1 --min-score 0").out == f"{first['id']}\n"
    assert "Left out 1 suspect" in nearvote("audit shop --ids suspects --top 1 --min-score 1").err
    nearvote("remove shop " + nearvote("audit shop --ids duplicates").out)
    index = Index.open("shop")
    assert set(index.names_of(index.ids)) & {"Bag/001.png", "Bag/copy.png"} == {"Bag/001.png"}


def test_the_demo_agrees_with_brute_force_and_its_next_commands_work(nearvote, sample):
    out = nearvote("demo --limit 40").out
    rows = [line.split() for line in out.splitlines()[1:13]]
    test = load_sample("test")
    for metric in ("l2", "l1"):
        ids, _ = oracle.nearest(sample.images, test.images[:40], 5, metric)
        accuracy = f"{np.mean(plurality(sample.labels[ids]) == test.labels[:40]):.1%}"
        own = [row for row in rows if row[2] == metric]
        assert [row[1] for row in own] == ["flat", "ivf", "ivf", "sieve", "sieve", "sieve"]
        assert [row[5:7] for row in own if row[4] == "exact"] == [["1.000", accuracy]] * 2
    assert "The most confident mistakes" in Path("nearvote-demo/report.html").read_text()
    first_command = next(line for line in out.splitlines() if line.startswith("  nearvote classify"))
    assert test.labels[0] in run_printed(nearvote, first_command).out


def test_the_demo_takes_photos_and_replaces_only_its_own_indexes(nearvote, shop):
    assert "each was left out of its own vote" in nearvote("demo photos --out tried").out
    nearvote("demo photos --out tried --limit 3")
    Path("report.html").write_text("mine")
    nearvote("demo photos --out .", fails="report.html is not the demo's")
    nearvote("remove tried/sieve-l1 0")
    nearvote("demo photos --out tried", fails="tried/sieve-l1")
    assert len(Index.open("tried/sieve-l1")) == 29
