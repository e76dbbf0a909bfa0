"""From Python functions to machine code, and from machine code to threads."""
