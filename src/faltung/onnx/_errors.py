"""What is wrong with a model, as opposed to what faltung lacks."""


class InvalidModelError(ValueError):
    """A model is truncated, inconsistent, or refers to data that it may not."""


class ForbiddenModelError(InvalidModelError):
    """It exceeds a limit or reaches outside its folder, so ONNX Runtime is not offered it."""


def restated(error: Exception, context: str) -> InvalidModelError:
    """With its context before it. What was forbidden stays so."""
    kind = ForbiddenModelError if isinstance(error, ForbiddenModelError) else InvalidModelError
    return kind(f"{context}: {error}")
