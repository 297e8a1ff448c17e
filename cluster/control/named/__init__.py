"""Lets other processes of the same user reach a cluster by its name."""
