"""fastbatch against stock fastai and hand-written torch. Run `python -m bench` from the repository's root."""
