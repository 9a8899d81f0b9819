"""Fitting the model of `signals.py` to evidence, for each rule that is voted by."""

from typing import NamedTuple

import numpy as np

from nearvote.contract import Array, Ties, Weights
from nearvote.contract.shares import Shares
from nearvote.voting.counting import Rule, share_out, vote
from nearvote.voting.evidence import Evidence
from nearvote.voting.signals import DEPTH, SIGNALS, weigh

# The weights without evidence, as with one reference a class: a clear lead is likely right, a far neighbour less so.
_PRIOR = np.array([[0, 0.25, 0.25, 0.5, 0, 0, 0, -0.5], [-0.5, 0.25, 0.25, 0.5, 0, 0, 0, -0.5]])
_STIFFNESS = np.array([0.1, 2, 2, 2, 2, 2, 2, 2])  # how firmly each weight is held to its prior
# A small held-out set tells how sure to be overall. How each signal counts is better told by the many references.
_HELD_STIFFNESS = np.array([10, 100, 100, 100, 100, 100, 100, 100])
_USUAL_SPREAD = 0.15
_MOST_REMEMBERED = 64
_NO_SIGNALS = np.empty((0, SIGNALS))


class _Rule(NamedTuple):
    k: int
    weights: Weights
    ties: Ties
    balance: bool


class Calibration:
    """Turns votes into chances. A rule's model is fitted at its first use, in milliseconds. Threads may share it."""

    def __init__(self, evidence: Evidence, positions: Array, sizes: Array, wider: "Calibration | None" = None) -> None:
        """`positions` gives the class of each id, or -1 for a reference that is gone or may not vote.

        Where only some references are searched, `wider` is the calibration of them all. It stands in as far as the
        evidence among those few is thin.
        """
        evidence = evidence.among(positions >= 0)
        # A filter or a removal may have left a reference alone in its class, and so bound to be labelled wrongly.
        evidence = evidence.keeping((evidence.held | (sizes[positions[evidence.ids]] > 1))[:, None])
        self._truth = positions[evidence.ids]
        self._positions = np.where(evidence.neighbors < 0, -1, positions[evidence.neighbors]).astype(np.int32)
        self._distances = evidence.distances.astype(np.float64)
        self._held, self._surest = evidence.held, evidence.surest
        self._sizes, self._wider = sizes, wider
        self._scales: tuple[float, float] = _scales(evidence) if wider is None else wider._scales
        self._models: dict[tuple[object, ...], Array] = {}

    def __len__(self) -> int:
        return int(self._surest.sum())

    def chances(
        self, positions: Array, distances: Array, winners: Array, shares: Shares, rule: Rule, classes: int
    ) -> Array:
        """The chance that each entry of `shares` is its query's class, given what `share_out` took and returned."""
        return _weigh(positions, distances, rule.k, classes, winners, shares, self._model(rule), _NO_SIGNALS)

    def accuracy(self, rule: Rule) -> float:
        """The share of the evidence that the vote labels rightly."""
        return float(
            (vote(self._positions, self._distances, self._sizes, self._within(rule)) == self._truth)[
                self._surest
            ].mean()
        )

    def log_loss(self, rule: Rule) -> float:
        """How surprising the evidence's true classes are: a steadier measure than accuracy, where errors are few."""
        rule = self._within(rule)
        winners, shares = share_out(self._positions, self._distances, self._sizes, rule)
        chances = self.chances(self._positions, self._distances, winners, shares, rule, len(self._sizes))
        given = np.bincount(shares.rows, chances * (shares.positions == self._truth[shares.rows]))
        return float(-np.log(np.maximum(given[self._surest], 1e-3)).mean())

    def _within(self, rule: Rule) -> _Rule:
        return _Rule(min(rule.k, self._positions.shape[1], DEPTH), rule.weights, rule.ties, rule.balance)

    def _model(self, rule: Rule) -> Array:
        key = (rule.k, rule.weights, rule.ties, rule.balance)
        if (model := self._models.get(key)) is None:
            if len(self._models) >= _MOST_REMEMBERED:
                self._models.clear()
            model = self._models[key] = self._fit(rule)
        return model

    def _fit(self, rule: Rule) -> Array:
        model = np.zeros((3, SIGNALS))
        model[:2] = _PRIOR if self._wider is None else self._wider._model(rule)[:2]
        model[2, :2] = self._scales
        if not len(self):
            return model
        rule = self._within(rule)
        winners, shares = share_out(self._positions, self._distances, self._sizes, rule)
        signals, rows = np.empty((len(shares.values), SIGNALS)), shares.rows
        chances = _weigh(self._positions, self._distances, rule.k, len(self._sizes), winners, shares, model, signals)
        right, won = shares.positions == self._truth[rows], shares.positions == winners[rows]
        # A later class is tried only if all before it were wrong. Any model's chances give that order.
        tried = ~won & (chances >= np.bincount(rows, chances * right)[rows])
        for turn, chosen in enumerate((won, tried)):
            stiffness = _STIFFNESS
            for part in (~self._held[rows], self._held[rows]):
                if part.any():
                    model[turn] = _logistic(signals[chosen & part], right[chosen & part], model[turn], stiffness)
                    stiffness = _HELD_STIFFNESS
        return model


def _weigh(
    positions: Array,
    distances: Array,
    k: int,
    classes: int,
    winners: Array,
    shares: Shares,
    model: Array,
    signals: Array,
) -> Array:
    chances = np.empty(len(shares.values))
    positions, distances = np.ascontiguousarray(positions, np.int32), np.ascontiguousarray(distances, np.float64)
    weigh(positions, distances, k, classes, winners, *shares, model, chances, signals)
    return chances


def _scales(evidence: Evidence) -> tuple[float, float]:
    """The typical distance to a nearest neighbour, and the typical step from its logarithm to the eighth's."""
    if not (apart := evidence.distances[evidence.distances[:, 0] > 0].astype(np.float64)).size:
        return evidence.typical, _USUAL_SPREAD
    step = float(np.median(np.log(apart[:, :8].max(axis=1) / apart[:, 0])))
    return float(np.median(apart[:, 0])), max(step, _USUAL_SPREAD / 10) if step else _USUAL_SPREAD


def _logistic(signals: Array, right: Array, prior: Array, stiffness: Array) -> Array:
    """The most probable weights under a Gaussian prior, by Newton's method with halved steps."""

    def cost(weights: Array) -> float:
        logits = signals @ weights
        return float((np.logaddexp(0, logits) - right * logits).sum() + stiffness @ (weights - prior) ** 2 / 2)

    weights, least = prior, cost(prior)
    for _ in range(50):
        chances = (1 + np.tanh(signals @ weights / 2)) / 2
        slope = signals.T @ (chances - right) + stiffness * (weights - prior)
        step = np.linalg.solve((signals.T * (chances * (1 - chances))) @ signals + np.diag(stiffness), slope)
        if step @ slope < 1e-6:
            break
        while (reached := cost(weights - step)) > least:
            step /= 2
        weights, least = weights - step, reached
    return weights
