"""Rows, tasks and targets, and the clean, pool and test splits."""
