"""How fastbatch takes part in a learner's loop. Read wrapper.py, then hooks.py and builtin.py."""
