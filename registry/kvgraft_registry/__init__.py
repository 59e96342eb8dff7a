"""The registry service, its catalog and its chunk stores. It has no public Python names."""

import logging

logging.getLogger(__name__).addHandler(logging.NullHandler())
