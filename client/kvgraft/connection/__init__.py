"""The parts of an open registry: what is trusted, where an artifact is, and how one is published."""
