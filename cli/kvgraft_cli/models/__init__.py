"""The commands that load a model."""
