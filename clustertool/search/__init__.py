"""Which settings to try next, and which to stop early. No I/O and no clock."""
