"""Scenario files: loading, checking and running."""
