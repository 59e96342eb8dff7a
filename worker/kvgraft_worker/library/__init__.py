"""The verified library: solutions that are checked before they are stored, and corpora cut into pages."""
