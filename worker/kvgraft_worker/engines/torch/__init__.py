"""What the transformers and vLLM engines share."""
