#!/usr/bin/env python3
"""Runs real_model/traces.py."""

from real_model.traces import main

if __name__ == "__main__":
    main()
