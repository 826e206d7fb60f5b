"""The Hydra entry points. No other package reads a `DictConfig`."""
