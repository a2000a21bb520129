"""Loaders that follow a plan. This layer knows fastai loaders, and no learner."""
