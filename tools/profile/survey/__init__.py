"""Follows every work item of a launch through the traced program, to learn how long it is and what it touches.

Only the statements that steer are computed: those that trip counts, conditions and coordinates come from.
"""
