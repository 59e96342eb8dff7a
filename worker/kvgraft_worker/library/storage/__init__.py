"""A library's signed index, and searching it."""
