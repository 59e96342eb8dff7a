"""What engines and the core share: the engine interfaces, prompts, results and the hardware."""
