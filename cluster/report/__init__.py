"""Views of the event history."""
