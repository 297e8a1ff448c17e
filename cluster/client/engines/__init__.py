"""What becomes of an op: it runs, is traced, or is only checked."""
