"""`shutdown` on a cloud."""
