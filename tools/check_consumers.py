#!/usr/bin/env python3
"""Runs consumers/formats.py."""

import sys

from consumers.formats import main

if __name__ == "__main__":
    sys.exit(main())
