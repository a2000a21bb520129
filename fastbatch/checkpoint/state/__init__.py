"""The state that is saved and restored.

`learner` has what every fit has, such as weights and the optimizer. `owners` lists the other objects and what is saved
of each, and `tracker` stores that through `encoding`.
"""
