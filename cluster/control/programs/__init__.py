"""Launches a program on a cluster, and watches it."""
