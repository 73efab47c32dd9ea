"""`launch` on a cloud."""
