"""The process that takes every connection to a kept port, and lets in only those of its own user.

It is a process because TensorFlow can hold any other's GIL while it waits for a connection. Its modules use only the
standard library, and little of that, so that it starts in a few milliseconds.
"""
