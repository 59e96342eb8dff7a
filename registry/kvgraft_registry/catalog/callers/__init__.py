"""The rows that say who may call, and which keys may sign."""
