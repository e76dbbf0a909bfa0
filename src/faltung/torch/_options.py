"""Options beside PyTorch, where threads default to its count rather than to all cores."""

from __future__ import annotations

import torch

from faltung.problem.options import Options, _scope, current_options, threads_were_chosen


def options_in_force() -> Options:
    current = current_options()
    threads = torch.get_num_threads()
    if current.threads == threads or threads_were_chosen(current):
        return current
    return current._replace(threads=threads)


def options_on_gpu() -> Options:
    """PyTorch's flags decide on TF32, unless `faltung.options` does, and may add determinism."""
    current, scope, cudnn = current_options(), _scope.get(), torch.backends.cudnn
    if scope is None or "allow_tf32" not in scope.changes:
        current = current._replace(allow_tf32=cudnn.conv.fp32_precision == "tf32")
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return current._replace(deterministic=True)
    return current
