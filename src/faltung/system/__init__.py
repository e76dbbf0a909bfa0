"""Cores, caches, fork, memory and folders: the only place that knows the operating system."""
