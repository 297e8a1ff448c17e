"""A file for each kind of task. docs/internals.md says how to add one."""
