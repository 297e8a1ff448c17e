"""Runs a user's program again and again under faults, and compares each run with a clean one."""
