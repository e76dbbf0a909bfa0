"""Keeping forks out of work that a child could not finish: importing the engine, and compiling.

The handlers are registered when the package is imported. One that the engine registered as it
loaded would be missed by a fork that is already waiting for it.
"""

import os
import threading

no_fork = threading.RLock()

os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
