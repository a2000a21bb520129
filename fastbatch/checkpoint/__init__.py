"""Checkpoints of a fit, for `ResumeCallback`. This package does three things:

- `files` writes and reads checkpoint files, so that the last good one is never lost.
- `state` takes the state of a fit out of a learner, and puts it back.
- `identity` tells whether a checkpoint belongs to this run.

`inspection` serves the last two, and `callback/resume/` decides when each is used.

A checkpoint is a dict that `torch.load(path, weights_only=True)` opens, so restoring runs no pickled code. Every key
and setting name in it is part of the format. `stored_names` explains those that the code spells differently.

    format, version             "fastbatch checkpoint", and 3
    settings, data, stream      what a rerun must match at the start of the fit
    finished, epoch, step       whether the fit is over; if not, the epoch and how many of its steps are done
    untrained                   present in the checkpoint from the start of a fit
    clocks, plan                each loader's seed and count of passes; a digest of this pass's order
    model, optimizer, scaler    their state dicts
    other_parameters            parameters that only the optimizer knows, such as a loss's own
    frozen                      the digest of each parameter that `model` leaves out
    tensors, files, own_files   tensors by digest; the files that hold the others; those that this fit has made
    options, growth             the options that the fit has set on loaders; the global batch over `bs`
    transforms, new_parts, new_datasets, optimizer_steps, items, changed_columns
                                what a rerun must match once it is restored
    trainable, has_gradient, frozen_idx, in_eval_mode
                                what is frozen, by parameter, group and layer
    progress, recorder, smooth_loss, valid_loss, metrics, callbacks
                                the learner's counters, histories of losses and schedules, and running sums
    sync_bn                     `DDPCallback`'s option, which a rerun that leaves it out takes over if it is False
    logs                        the length of each appended CSV log
    before_after_fit            weights that `after_fit` has changed, as they were before it
    ranks                       for each: `random` state, accumulated `gradients`, `hidden` states, `buffers`, a
                                `stream`'s progress, and `attributes` (see `state/tracker.py`)

Older versions are read as they are, and a fact that they lack is not compared. Version 2 also holds the changed
attributes of datasets, and a `probe` and a `sample` that go unused. Version 1 has no `data`, and has `callbacks` and
`turned` in place of `attributes`.
"""
