"""A small complete engine. Nothing is imported here, so that `model` can be used without kvgraft."""
