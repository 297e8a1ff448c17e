"""How requests and tensors get to a task."""
