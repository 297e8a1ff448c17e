"""Random work under random faults, checked against a model."""
