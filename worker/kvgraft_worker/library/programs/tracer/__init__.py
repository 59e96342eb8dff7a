"""Runs a program in exact arithmetic, and notes what kind of result each of its steps has.

This package runs in the sandbox, where `tracing.py` copies it under another name. So its modules import
each other by relative names, and import nothing else of kvgraft.
"""
