"""What engines compute with."""
