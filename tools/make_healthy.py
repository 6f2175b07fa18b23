#!/usr/bin/env python3
"""Runs real_model/healthy.py."""

import sys

from real_model.healthy import main

if __name__ == "__main__":
    sys.exit(main())
