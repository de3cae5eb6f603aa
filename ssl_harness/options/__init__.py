"""What a user can ask for: flags, settings, presets, methods and experiments."""
