"""A replica: gRPC, TLS, health and metrics."""
