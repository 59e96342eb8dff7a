"""Served state: what a batching server computed, stored as turns of its callers' conversations.

Each rank stores a conversation of its own, so no state passes between processes. The scheduler looks them
all up, and grafts as far as every rank's reaches.
"""
