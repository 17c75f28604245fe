"""The jobs service: when a workload starts and stops, why it ended, and its log."""
