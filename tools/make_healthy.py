#!/usr/bin/env python3
"""Runs real_model/healthy/command.py."""

import sys

from real_model.healthy.command import main

if __name__ == "__main__":
    sys.exit(main())
