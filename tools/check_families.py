#!/usr/bin/env python3
"""Runs consumers/families.py."""

import sys

from consumers.families import main

if __name__ == "__main__":
    sys.exit(main())
