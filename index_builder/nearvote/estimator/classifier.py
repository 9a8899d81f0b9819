"""The estimator. scikit-learn validates the data, so its messages and its data frame handling carry over."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from nearvote.contract import Array, InvalidInputError, whole_number
from nearvote.estimator.parameters import check_choices, resolve_metric, threads_for
from nearvote.index import Settings
from nearvote.index.answering import leave_out
from nearvote.search import Found, Space, build_searcher
from nearvote.voting import share_out

# ruff: noqa: N803  (scikit-learn's callers name the data `X`)


class KNeighborsClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A replacement for `sklearn.neighbors.KNeighborsClassifier` on dense data, under L2, L1 and cosine.

    The parameters are scikit-learn's. Search is always exact, so `algorithm` and `leaf_size` change nothing. A tied
    vote goes to the lowest class, and of two samples at the same distance the earlier is the nearer.
    """

    def __init__(
        self,
        n_neighbors: int | None = 5,
        *,
        weights: str | Callable[[Array], Array] | None = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: Mapping[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any) -> Self:
        """Index the samples `X`, (n, features), whose labels are `y`, (n,) or (n, outputs)."""
        if self.n_neighbors is not None:  # None leaves it to each call of `kneighbors`
            whole_number("n_neighbors", self.n_neighbors)
        whole_number("leaf_size", self.leaf_size)
        check_choices(self.weights, self.algorithm)
        effective_metric, metric = resolve_metric(self.metric, self.p, self.metric_params)
        samples, labels = validate_data(self, X, y, multi_output=True)
        if sparse.issparse(labels):
            raise InvalidInputError("nearvote does not support sparse labels. Use y.toarray().")
        outputs_2d = labels.ndim == 2 and labels.shape[1] > 1
        if labels.ndim == 2 and not outputs_2d:
            labels = column_or_1d(labels, warn=True)
        check_classification_targets(labels)

        space = Space.fit(samples, metric, "none")
        self._searcher = build_searcher(samples, space, calibrate=False, threads=threads_for(self.n_jobs))
        self._outputs = [np.unique(column, return_inverse=True) for column in labels.reshape(len(labels), -1).T]
        self.outputs_2d_ = outputs_2d
        self.classes_ = self._per_output([classes for classes, _ in self._outputs])
        self.n_samples_fit_ = len(samples)
        self.effective_metric_ = effective_metric
        self.effective_metric_params_: dict[str, Any] = {}
        return self

    def predict(self, X: Any) -> Array:
        """Each sample's label. With None for `X`, each fitted sample's, by the vote of the others."""
        labels = [classes.take(winners) for classes, winners, _ in self._votes(X, probabilities=False)]
        return np.stack(labels, axis=1) if self.outputs_2d_ else labels[0]

    def predict_proba(self, X: Any) -> Any:
        """Each class's share of each sample's vote, (n, classes); a list of those for several outputs."""
        return self._per_output([shares for _, _, shares in self._votes(X, probabilities=True)])

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and rows of each sample's neighbours. Without `X`, of each fitted sample among the others."""
        found = self._search(X, n_neighbors)
        return (found.distances, found.ids) if return_distance else found.ids

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """`kneighbors` as a CSR matrix, (n, fitted samples), that holds ones or distances."""
        if mode not in ("connectivity", "distance"):
            raise InvalidInputError(f"mode must be 'connectivity' or 'distance', not {mode!r}.")
        rows, distances = self._search(X, n_neighbors)
        values = distances.ravel() if mode == "distance" else np.ones(rows.size)
        matrix = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        starts = np.arange(0, rows.size + 1, rows.shape[1])
        return matrix((values, rows.ravel(), starts), shape=(len(rows), self.n_samples_fit_))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def _search(self, X: Any, n_neighbors: int | None) -> Found:
        check_is_fitted(self, "_searcher")
        k = whole_number("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        searcher, threads = self._searcher, threads_for(self.n_jobs)
        queries = searcher.vectors(searcher.ids) if X is None else validate_data(self, X, reset=False)
        if k > (available := self.n_samples_fit_ - (X is None)):
            raise InvalidInputError(f"n_neighbors is {k:,}, and there are only {available:,} samples to choose from.")
        if X is None:
            return leave_out(searcher.search(queries, k + 1, threads=threads), searcher.ids)
        return searcher.search(queries, k, threads=threads)

    def _votes(self, X: Any, *, probabilities: bool) -> Iterator[tuple[Array, Array, Array]]:
        """For each output, its classes, the winners' positions among them and the probabilities."""
        check_choices(self.weights, self.algorithm)
        rows, distances = self._search(X, None)
        if callable(self.weights):
            distances = _as_distances(np.asarray(self.weights(distances), np.float64), rows.shape)
        uniform = self.weights in ("uniform", None)
        settings = Settings(k=rows.shape[1], weights="uniform" if uniform else "distance", ties="lowest")
        for classes, positions in self._outputs:
            sizes = np.ones(len(classes), np.int64)  # only balanced votes use them
            voters = positions.take(rows)
            winners, divided = share_out(voters, distances, sizes, settings)
            shares = divided.dense(len(classes)) if probabilities else np.empty((0, len(classes)))
            if callable(self.weights):  # classes with an infinite weight tie, however many such votes each has
                infinite = distances == 0
                decided = np.flatnonzero(infinite.any(axis=1))
                winners[decided] = np.where(infinite, voters, len(classes))[decided].min(axis=1)
                if probabilities:
                    tied = np.zeros((len(rows), len(classes)), bool)
                    tied[np.nonzero(infinite)[0], voters[infinite]] = True
                    shares[decided] = tied[decided] / tied[decided].sum(axis=1, keepdims=True)
            yield classes, winners, shares

    def _per_output(self, values: list[Array]) -> Any:
        return values if self.outputs_2d_ else values[0]


def _as_distances(weights: Array, shape: tuple[int, ...]) -> Array:
    """The distances under which the vote's 1/d rule gives these weights, to within rounding. Infinity's is 0."""
    if weights.shape != shape or not (weights >= 0).all() or not weights.any(axis=1).all():
        raise InvalidInputError(
            f"The weights function must return weights from 0 in the distances' shape, {shape}, "
            "and not only zeros for any sample."
        )
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        return np.where(weights == np.inf, 0, weights.max(axis=1, keepdims=True) / weights)
