"""Ports, and the proxy between tasks."""
