"""`shutdown` on machines that stay: stop the work, then try to save its records, and tidy up."""
