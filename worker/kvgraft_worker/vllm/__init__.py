"""The import path that vLLM servers are configured with. The code is in `engines.vllm`."""
