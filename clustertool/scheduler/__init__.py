"""Which trial runs where, and what an attempt's end means. No I/O and no clock."""
