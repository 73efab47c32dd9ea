"""Search spaces, trial states, the scheduler and ranking. No I/O and no clock."""
