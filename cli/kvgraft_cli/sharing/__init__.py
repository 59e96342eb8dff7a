"""The commands that connect this machine to a team's registry."""
