"""An OpenAI-compatible server for one model. `kvgraft serve-model` runs it."""
