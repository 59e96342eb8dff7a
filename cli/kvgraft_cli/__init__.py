"""The `kvgraft` command: it parses, calls and prints. It has no public Python names."""
