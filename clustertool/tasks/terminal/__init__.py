"""Output that changes over time: live views, the progress line, and streamed lines."""
