"""The keys in a checkpoint that are spelt differently from the code. Checkpoints on disk have them, so they stay."""

EPOCH_SEEDS = "clocks"  # the state of each loader's `EpochSeed`
BS_FACTOR = "growth"  # the global batch, as a multiple of the loader's `bs`
CHANGED_NUMBERS = "turned"  # in format 1, the numeric attributes that callbacks had changed
#: For a loader that a callback holds: its attribute `dl_state.epoch_seed`, and the class `EpochSeed`.
EPOCH_SEED_ATTRIBUTE, EPOCH_SEED_CLASS = "feed.clock", "fastbatch.data.clock:Clock"
