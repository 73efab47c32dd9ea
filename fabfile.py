"""Makes clustertool's commands available to `fab`. A project's own fabfile does the same."""

from clustertool.tasks import *  # noqa: F403
