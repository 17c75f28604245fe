"""The host agent: runs jobs as processes or containers. See docs/agent.md."""
