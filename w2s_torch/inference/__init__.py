"""Applying a saved student to new inputs."""
