"""The MADDPG algorithm and its training loop. docs/walkthrough.md explains it in reading order."""
