"""The estimator package."""
