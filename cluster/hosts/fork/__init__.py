"""The fork server, and what its children do."""
