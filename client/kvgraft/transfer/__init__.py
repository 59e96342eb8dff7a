"""Moving chunks between a registry, an archive, the local cache and memory."""
