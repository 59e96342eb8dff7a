"""The rows of stored conversations."""
