"""Receive code and data from the controller."""
