"""Where TensorFlow's `tf.device` scope points."""

from typing import Any

HERE = "/job:localhost"


def is_on_a_task(python_context: Any) -> bool:
    job = python_context.device_spec.job
    return bool(job) and f"/job:{job}" != HERE
