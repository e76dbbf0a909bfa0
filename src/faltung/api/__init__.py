"""The public functions, layers and plans: check, plan, run."""
