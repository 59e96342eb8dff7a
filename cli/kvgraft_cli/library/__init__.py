"""The commands under `library`."""
