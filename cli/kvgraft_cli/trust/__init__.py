"""The commands for keys, signers, the log and audits."""
