"""Networks: nodes with inferred shapes, fused and compiled into one list of steps."""
