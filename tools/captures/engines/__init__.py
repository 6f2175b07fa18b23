"""Programs such as users write. None knows of bloomery."""
