"""Results as tables, lines of text and JSON."""
