"""The speed and memory of convert, diff and run, beside their peers in one run."""
