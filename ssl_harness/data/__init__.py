"""From a name or a path to images."""
