"""Runs `bloomery diff` on servers and rollouts, healthy and with a planted fault."""
