"""Running and verifying an entry's program."""
