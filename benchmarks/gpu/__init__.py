"""The check for a GPU machine that has no network: `make gpu-check`."""
