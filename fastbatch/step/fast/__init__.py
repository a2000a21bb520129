"""The parts of fastai's step that `FastStepCallback` does with less work on the host.

Each part stands in for a function of fastai's. At every call it checks that this function is the one that would run,
on values for which it gives the same result, and otherwise leaves the work to fastai.

    methods.py     the learner's methods of a step, which call the others
    optimizer.py   SGD, RMSProp, Adam and RAdam on all parameters at once
    events.py      firing an event only to the callbacks that handle it
    recorder.py    the smoothed loss and the progress bar, without waiting for the device
    schedule.py    `fit_one_cycle` and its relatives, without tensors
    batch.py       putting a batch in `learn.xb` and `learn.yb`
    loss.py        fastai's flattened losses, without tensor subclasses
"""
