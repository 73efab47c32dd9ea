"""Read numbers from a program's output and from its metric files."""
