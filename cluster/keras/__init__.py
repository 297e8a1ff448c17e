"""Makes Keras 3's `fit` across workers give what it gives on one process.

A launched program loads this package by its path, so it imports nothing else of tfcluster, and itself only relatively.
"""


def enable() -> None:
    """Call it before `fit`. `tfcluster launch` does so by itself. Models without such a strategy are left alone."""
    import keras

    if keras.__version__.startswith("3.") and keras.backend.backend() == "tensorflow":
        from . import install

        install.once()
