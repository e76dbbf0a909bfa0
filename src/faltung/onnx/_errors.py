"""What is wrong with a model, as opposed to what faltung lacks."""


class InvalidModelError(ValueError):
    """A model is truncated, inconsistent, or refers to data that it may not."""
