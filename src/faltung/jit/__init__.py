"""From Python functions to machine code. The only importer of llvmlite."""
