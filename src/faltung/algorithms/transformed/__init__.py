"""Fewer products through a transform: the winograd and fft algorithms."""
