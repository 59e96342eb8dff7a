"""The calls about stored conversations, and their expiry."""
