"""The calls about what is stored, read and saved."""
