"""Deposit, graft and replay, written once for every engine."""
