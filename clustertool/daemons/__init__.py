"""Entry points of the background processes. They wire the layers together."""
