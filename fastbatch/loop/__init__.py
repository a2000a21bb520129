"""How fastbatch takes part in a learner's training loop: hook points, their order, and each pass's loader."""
