"""Each command's flags, and the few lines that call the SDK."""
