"""Filters of images with few channels. The lanes hold neighbouring elements of a row."""
