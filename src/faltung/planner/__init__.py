"""Choosing among the algorithms' schedules, and remembering the choice."""
