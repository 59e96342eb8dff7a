"""Encrypting a namespace, rotating its key, and destroying it."""
