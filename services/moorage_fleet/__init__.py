"""The fleet service: fleets, their instances, and the ledger of who holds which block."""
