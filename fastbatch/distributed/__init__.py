"""Starting ranks, communicating among them, and combining their gradients, buffers and metrics."""
