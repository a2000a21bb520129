"""Reading iterable datasets, which fastbatch calls streams. Their adapters are in sources/stream.py.

A `StreamReader` (reader.py) reads one copy of a stream in one process, and can find its place again in a later run.
That is all that a stream needs which every rank reads in full.

With `sharded=True` each rank has its own stream. A `ShardReader` (shard_reader.py) merges what that rank's workers
read, and a `ShardedPass` (sharded_pass.py) evens out the ranks, so that every batch has its planned size.
compare.py tells from samples whether two readers repeat each other, and choosing.py applies `n` and `sharded`.
"""
