"""This machine's home folder, logins and environment variables."""
