"""One client on one cluster: checks and errors."""
