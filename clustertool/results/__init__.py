"""From reported metrics to curves, rankings and advice. No I/O and no clock."""
