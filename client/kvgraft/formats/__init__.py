"""What is stored and signed, as values and pure functions over bytes. See docs/format.md."""
