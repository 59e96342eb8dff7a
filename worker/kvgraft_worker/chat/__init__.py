"""From OpenAI-style messages to the model's own tokens, cut into segments."""
