"""Finding, checking, guarding and resuming from what a program saves."""
