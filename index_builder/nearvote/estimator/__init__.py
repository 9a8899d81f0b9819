"""scikit-learn's `KNeighborsClassifier`, on nearvote's exact search."""

from nearvote.estimator.classifier import KNeighborsClassifier

__all__ = ["KNeighborsClassifier"]
