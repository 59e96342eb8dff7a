"""From a reply's tokens to its text, its reasoning and its tool calls, as they come."""
