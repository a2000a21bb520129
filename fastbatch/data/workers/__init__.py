"""The worker processes that build a loader's batches. Each pass works on a new copy of the dataset.

In the main process, a `WorkerGroup` (group.py) runs workers through torch's `DataLoader`. Forked ones end with their
pass. Spawned ones are slow to start, so a loader's `WorkerPool` (pool.py) keeps them, and they get the data for each
pass as a `Parcel` (parcel.py). In a worker, `WorkerDataset` (process.py) answers each `BatchRequest` with a
`BatchResult`, which travels back as transport.py and shared_buffers.py describe.
"""
