"""Plumbing that knows nothing of clusters."""
