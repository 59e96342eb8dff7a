"""The commands that move, manage and show artifacts."""
