"""Plumbing that knows nothing of artifacts: digests, files, text, threads and limits."""
