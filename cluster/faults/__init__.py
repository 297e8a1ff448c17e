"""A file for each lasting fault. docs/internals.md says how to add one."""
