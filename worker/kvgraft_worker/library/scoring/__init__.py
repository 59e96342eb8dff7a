"""Evaluating a library, with signed receipts."""
