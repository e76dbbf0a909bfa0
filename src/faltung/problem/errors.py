"""The errors and warnings that are ours."""


class UnsupportedError(ValueError):
    """An algorithm or a plan cannot serve a problem. The message says why."""


class WorkspaceError(MemoryError):
    """A call could not allocate its workspace. It has written nothing."""


class AssumptionWarning(UserWarning):
    """A gradient had to assume its groups or its shape. The message says how to state them."""
