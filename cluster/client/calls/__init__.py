"""Calls, their order and their deadlines. Nothing here knows what a call does."""
