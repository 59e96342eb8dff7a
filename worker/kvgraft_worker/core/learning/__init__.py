"""A cache that fills itself: servers ask for the prefixes that recur, and workers deposit them."""
