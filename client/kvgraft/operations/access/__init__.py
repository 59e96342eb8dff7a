"""Who may call, and whose signatures count."""
