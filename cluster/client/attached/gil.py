"""Frees the GIL in those of TensorFlow's calls that would hold it while they wait for a task.

With it held, no thread could resume that task, notice that its host is lost, or answer Ctrl-C.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from cluster.client.attached.scope import is_on_a_task
from cluster.native.library import NativeError, api


def release_in_function_calls(context_handle: object, context: int) -> None:
    """A function is sent to every task when it is traced, and withdrawn when it is dropped."""
    from tensorflow.python import pywrap_tfe

    def replace(name: str, convert: Callable[[Any], object]) -> None:
        original, without_gil = getattr(pywrap_tfe, name), getattr(api, name)

        def call(handle: object, argument: Any) -> None:
            try:
                if handle is context_handle:
                    without_gil(context, convert(argument))
                    return
            except NativeError:
                # It was refused before anything was sent, and TensorFlow raises that in its own way.
                pass
            original(handle, argument)

        setattr(pywrap_tfe, name, call)

    # A pybind11 object begins with the pointer that it wraps.
    replace(
        "TFE_ContextAddFunction", lambda function: ctypes.c_void_p.from_address(id(function) + object.__basicsize__)
    )
    replace("TFE_ContextRemoveFunction", lambda name: name.encode() if isinstance(name, str) else name)


def release_in_conversions(python_context: Any) -> None:
    """Where the scope names a task's CPU in full, a Python value is sent there as it becomes a tensor."""
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager.core import _FallbackException
    from tensorflow.python.framework import constant_op, ops

    convert, execute = constant_op.convert_to_eager_tensor, pywrap_tfe.TFE_Py_FastPathExecute

    def would_send(context: Any) -> bool:
        return context is python_context and is_on_a_task(context) and "/device:CPU:0" in context.device_name

    def convert_here_and_send(value: Any, ctx: Any, dtype: Any = None) -> Any:
        if not would_send(ctx) or isinstance(value, ops.EagerTensor):
            return convert(value, ctx, dtype)
        with ctx.device(None):
            local = convert(value, ctx, dtype)
        return constant_op._eager_identity(local, ctx)

    def execute_unless_it_would_send(context: Any, *arguments: Any) -> Any:
        if would_send(context):
            # The op then converts its inputs in Python.
            raise _FallbackException("an input may have to be sent")
        return execute(context, *arguments)

    constant_op.convert_to_eager_tensor = convert_here_and_send
    pywrap_tfe.TFE_Py_FastPathExecute = execute_unless_it_would_send
