"""Receive code and data from the controller, and send trials' files back."""
