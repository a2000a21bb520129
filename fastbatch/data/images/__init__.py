"""The `fast_images` and `presize` options.

opener.py reads the files of a dataset's image columns, which decoding.py turns into the `Pixels` of pixels.py. fast.py
runs fastai's item transforms on those. presize.py puts the transform of shrinking.py ahead of a loader's own.
points.py warns of transforms that misplace points.
"""
