"""Ordinary TensorFlow on a cluster, through TensorFlow's own global context."""
