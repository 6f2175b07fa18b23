"""Writes fixtures/, each part through its real producer."""
