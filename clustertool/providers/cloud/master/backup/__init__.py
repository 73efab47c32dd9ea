"""What the next master needs of this one."""
