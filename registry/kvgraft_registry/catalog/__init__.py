"""The database: its schema, its transactions and every query."""
