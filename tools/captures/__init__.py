"""Runs real engines under `bloomery diff MODEL -- COMMAND`, healthy and with a wrong setting."""
