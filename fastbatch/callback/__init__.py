"""The public callbacks. One that needs several files has a folder."""
