"""Small tools that every layer may use. Of the rest of fastbatch, they import only compat.py and errors.py."""
