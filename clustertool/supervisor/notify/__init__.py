"""`notify`: find the events, record them, and send each address its messages."""
