"""Messages generated from protos/kvgraft/v1 by `make protos`."""
