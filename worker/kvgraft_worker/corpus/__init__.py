"""Many artifacts at once, shared out among workers that never talk."""
