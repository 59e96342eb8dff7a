"""What the transformers and vLLM engines share. Every module here needs torch."""
