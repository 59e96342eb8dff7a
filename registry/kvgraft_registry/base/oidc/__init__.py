"""Callers who prove who they are with a JWT from an OpenID Connect issuer."""
