"""Cores, caches, fork, memory and folders: the only place that knows the operating system."""

import time

IMPORTED_AT = time.time()  # before any module that generates code
