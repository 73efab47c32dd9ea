"""What a trial's folder holds, and which of it the trial wrote."""
