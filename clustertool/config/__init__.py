"""Files to frozen, typed values, and every message about a bad file."""
