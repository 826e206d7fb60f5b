"""Adapters to scikit-learn's estimator interface."""

lazy from w2s_torch.estimators.classifier import WeakToStrongClassifier

__all__ = ["WeakToStrongClassifier"]
