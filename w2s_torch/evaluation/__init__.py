"""Metrics, intervals and diagnostics of fitted arms, and the typed `RunSummary`."""
