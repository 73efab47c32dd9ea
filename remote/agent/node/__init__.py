"""One-shot operations on the whole node: inspect it, stop its work, read its records."""
