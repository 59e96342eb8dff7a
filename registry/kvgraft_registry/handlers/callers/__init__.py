"""The calls that say who may call, and which keys may sign."""
