"""A transformers model in portable arithmetic."""
