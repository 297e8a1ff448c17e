"""Remote execution: tensors, variables, ops and functions."""
