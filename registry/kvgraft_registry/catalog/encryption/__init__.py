"""Which namespaces are encrypted, and their keys."""
