"""The runs service: what users submit, which jobs should exist for it, and why it ended."""
