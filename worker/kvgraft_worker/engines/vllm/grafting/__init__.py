"""The connector, which grafts inside a vLLM server."""
