"""Mirroring namespaces from one registry to another. Start at `mirror.py`, which orders the steps."""
