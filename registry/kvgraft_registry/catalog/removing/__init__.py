"""Retention, collection and erasure."""
