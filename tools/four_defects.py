#!/usr/bin/env python3
"""Runs gauntlet_runs/four_defects.py."""

from gauntlet_runs.four_defects import main

if __name__ == "__main__":
    main()
