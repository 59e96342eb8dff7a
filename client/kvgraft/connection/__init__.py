"""Finding artifacts in a registry, and checking its answers against this machine's trust."""
