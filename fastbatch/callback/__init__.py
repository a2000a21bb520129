"""The callbacks, one a file, and the hooks that they share."""
