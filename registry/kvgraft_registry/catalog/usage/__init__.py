"""What is stored, read and saved."""
