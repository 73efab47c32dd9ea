"""Carry out the scheduler's actions on nodes."""
