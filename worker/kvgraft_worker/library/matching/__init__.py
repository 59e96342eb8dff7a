"""Deciding whether two questions, or two answers, are the same."""
