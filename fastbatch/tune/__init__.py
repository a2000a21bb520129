"""Tools that time a learner and suggest settings. Importing this adds their three methods to `Learner`.

Each method opens a session (session.py) and runs trials (trial.py): short fits, which a sandbox undoes (sandbox.py).
"""

from fastbatch.tune import bs_find, diagnose, workers_find  # noqa: F401
