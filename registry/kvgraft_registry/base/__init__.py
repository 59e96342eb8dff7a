"""Rights, settings, events and logging, which every other layer uses."""
