"""`init`: write a project's first cluster file, sweep file and fabfile."""
