"""Python's operators and indexing, as TensorFlow ops that give what NumPy gives."""
