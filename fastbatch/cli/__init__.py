"""The `fastbatch` command."""
