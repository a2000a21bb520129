"""The `cache` option: items kept in memory that workers and ranks share.

dataset_cache.py gives each pass a cache that is up to date by key.py and files.py, after determinism.py has checked
that the items can be cached. packing.py turns an item into a record of bytes, and store.py holds the records.
"""
