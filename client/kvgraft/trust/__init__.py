"""Whose state may be grafted. Nothing here does I/O."""
