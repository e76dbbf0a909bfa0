"""From a filter's passes to the steps that compute it: its arithmetic, its taps and its blocks."""
