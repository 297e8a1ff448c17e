"""What stock TensorFlow cannot do once it is part of a cluster is refused, with what to do instead."""

from typing import Any, NoReturn

from cluster.client.attached.scope import HERE, is_on_a_task


def explain(python_context: Any) -> None:
    call_function = python_context.call_function

    def call_and_check(*arguments: Any, **keywords: Any) -> Any:
        outputs, caller = call_function(*arguments, **keywords), python_context.device_name
        # Such a result looks fine, and fails wherever it is first used.
        if is_on_a_task(python_context) and any(f"{HERE}/" in one.backing_device for one in outputs or ()):
            raise RuntimeError(
                f"A function that is called on {caller} cannot return a tensor that is made in this process, as that "
                "of a Python callback (py_function, numpy_function) is. Call the function outside tf.device, and put "
                "the tf.device inside it."
            )
        return outputs

    python_context.call_function = call_and_check
    python_context.configure_collective_ops = _refuse_collectives


def _refuse_collectives(*_arguments: Any, **_keywords: Any) -> NoReturn:
    # Of this type, since a strategy with one worker catches it and goes on.
    raise RuntimeError(
        "This process has called attach_tensorflow(), so it is a cluster's client, and cannot also be a worker of "
        "MultiWorkerMirroredStrategy. Put the training in a script or a function, and run that on the workers with "
        "tfcluster launch or Cluster.launch."
    )
