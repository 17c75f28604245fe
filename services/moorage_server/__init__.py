"""Wires any subset of the services into one process."""

import os

# Read when grpc is imported. With its fork handlers on, some child processes die at birth.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
