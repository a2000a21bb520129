"""The worker processes that build a loader's batches.

In the main process, a loader's `WorkerPool` (pool.py) decides whether its workers can serve another pass, and a
`WorkerGroup` (group.py) runs them through torch's `DataLoader`. In a worker, `WorkerDataset` (process.py) answers
each `BatchRequest` with a `BatchResult`, which travels back as transport.py and shared_buffers.py describe.
"""
