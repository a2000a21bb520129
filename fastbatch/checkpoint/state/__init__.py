"""The state that is saved and restored.

`learner` has what every fit has, such as weights and the optimizer. `tracker` finds the rest by watching the attributes
of the objects that `owners` lists, and stores them through `encoding`. `unsaved` warns of what cannot be stored.
"""
