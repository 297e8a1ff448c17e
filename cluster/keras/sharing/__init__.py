"""Shares a step's work out by rows, while TensorFlow traces it.

The step is traced as on one process. A tensor is either *whole*, the same on every worker, or *split* along one axis.
An op with a rule in `op_rules` runs on this worker's rows. Any other gets whole inputs, which is slower but right.
"""
