"""Choices among made-up runs, whose speeds and mistakes are known."""

from pathlib import Path

import numpy as np

from nearvote.contract import Neighbors
from nearvote.datasets import Dataset
from nearvote.evaluation import Interval, Latency, Setting, Target, summaries
from nearvote.evaluation.answers import Answers
from nearvote.evaluation.choice import choose
from nearvote.evaluation.results import Run


def run(recall, speed, wrong, count=10_000, name="my index", folder=True):
    labels = (np.arange(count) < wrong).astype(int)
    setting = Setting(
        *(name, "sieve", "l2", 5, recall, count - wrong, 1 - wrong / count, Interval(0, 1), recall, 1, 0, speed),
        *(Latency(1, 1, 1, 1), None, 1),
    )
    found = Neighbors(labels[:, None], labels[:, None], labels[:, None], None, "")
    target = Target(name, None, Path(name) if folder else None)
    return Run(
        setting, target, Dataset(labels, np.zeros(count, int)), Answers(labels, labels, labels, labels, labels, found)
    )


def test_the_fastest_setting_within_the_loss_is_chosen_with_its_command():
    choice = choose([run(0.9, 900, 600), run(0.95, 500, 505), run(0.99, 300, 500), run(1.0, 100, 500)], 0.2, {"k": 7})
    assert (choice.chosen.setting.recall, choice.chosen.loss, choice.undecided) == (0.95, 0.0005, ())
    assert choice.command == "nearvote set 'my index' --recall 0.95 --k 7"
    assert "at 5.0x its speed: it loses 0.05 points" in summaries.verdict(choice)[0]


def test_equal_scores_on_few_queries_prove_nothing():
    choice = choose([run(0.9, 900, 20, count=500), run(1.0, 100, 20, count=500)], 0.2, {})
    assert (choice.chosen, choice.command) == (None, None)
    assert "too few queries to tell whether my index at recall 0.9" in summaries.verdict(choice)[0]


def test_a_faster_setting_that_is_in_doubt_is_mentioned_and_not_chosen():
    choice = choose([run(0.9, 900, 518), run(0.99, 300, 500), run(1.0, 100, 500)], 0.2, {})
    assert choice.chosen.setting.recall == 0.99
    assert "too few queries to tell for my index at recall 0.9" in summaries.verdict(choice)[1]


def test_the_faster_of_two_exact_kinds_is_chosen_when_nothing_else_will_do():
    runs = [run(1.0, 10, 500, name="flat"), run(0.9, 900, 700), run(1.0, 100, 500, name="host:1/a", folder=False)]
    choice = choose(runs, 0, {})
    assert (choice.chosen.setting.target, choice.command) == ("host:1/a", "nearvote set DIR --recall 1")
    assert "DIR is the folder" in summaries.verdict(choice)[-1]


def test_exact_search_is_not_given_up_for_a_gain_within_the_noise():
    choice = choose([run(0.9, 103, 500), run(1.0, 100, 500)], 0.2, {})
    assert choice.command.endswith("--recall 1")
    assert summaries.verdict(choice)[0].startswith("Nothing clearly faster than my index with exact search")


def test_a_fast_but_poor_index_is_not_chosen_for_matching_its_own_exact_search():
    choice = choose([run(1.0, 9000, 3000, name="tiny"), run(1.0, 100, 500)], 0.2, {})
    assert choice.chosen.setting.target == choice.baseline.target == "my index"


def test_a_negative_loss_is_told_as_a_gain():
    choice = choose([run(0.9, 900, 490), run(1.0, 100, 500)], 0.2, {})
    assert "it gains 0.10 points (95% interval 0.03 to 0.17)" in summaries.verdict(choice)[0]
