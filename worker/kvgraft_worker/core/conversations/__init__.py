"""Conversations in the registry: going on from the turns that others stored, and adding to them."""
