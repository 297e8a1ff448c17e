"""FunctionDefs: reading, guarding and registering them."""
