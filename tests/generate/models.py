from contextlib import contextmanager

from loratune import FineTuner


@contextmanager
def placed_model(model, **keys):
    """The model as a task that generates gets it."""
    current = FineTuner(model, **{"dtype": "fp32"} | keys)._current
    try:
        yield current.ready().generate(lambda placed: placed)
    finally:
        current.unload()
