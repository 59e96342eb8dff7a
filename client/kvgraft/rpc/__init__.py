"""Calling a registry, in this process or over gRPC."""
