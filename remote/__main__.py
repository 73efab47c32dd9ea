"""Entry point of the agent's folder on a node: `python3 FOLDER MODE CLUSTER NODE`."""

from agent.main import main

main()
