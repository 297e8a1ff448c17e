"""Each does the same work its own way. A timed call ends when its result is where it was asked for."""
