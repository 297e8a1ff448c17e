"""The only code that touches TensorFlow's C API."""
