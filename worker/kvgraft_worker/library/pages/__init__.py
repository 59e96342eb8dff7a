"""A corpus: reading its files, cutting them into pages, and finding the page that answers."""
