"""What the SDK offers without a model, a file for each group of operations."""
