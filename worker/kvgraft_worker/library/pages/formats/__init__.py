"""A reader for each format of document. Each gives the text that a person sees, and names what it lacks."""
