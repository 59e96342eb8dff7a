"""The console: pages that only read, rendered on the server."""
