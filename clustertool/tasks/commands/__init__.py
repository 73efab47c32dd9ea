"""The commands, by subject. A new one also goes in ../__init__.py and ../examples.py."""
