"""What every service is built from: database, reconciler, RPC, and the link to a host."""
