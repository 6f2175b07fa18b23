#!/usr/bin/env python3
"""Runs oracle/trace_hf.py."""

import sys

from oracle.trace_hf import main

if __name__ == "__main__":
    sys.exit(main())
