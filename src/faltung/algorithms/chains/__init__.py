"""A depthwise layer in one task with the dense layers around it: its head and its tail.

Chains are made from the layers' own schedules, whose tiles and packed weights they keep.
"""
