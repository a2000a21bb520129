"""One training step done in parts, by several ranks or in several pieces, with the gradient of the whole."""
