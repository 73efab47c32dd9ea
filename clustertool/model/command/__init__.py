"""A command with `{{placeholders}}`, and how a setting reaches it without becoming shell text."""
