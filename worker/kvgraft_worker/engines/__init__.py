"""One folder for each engine. None imports another, and `torch` holds what two of them share."""
