"""Run one attempt: claim it, start its command, watch it and record its end."""
