"""A file for each group of calls, and the dispatcher in front of them."""
