"""Detecting changes to a dataset and its transforms, so that no worker or cache goes on serving the old ones.

scan.py follows objects, code_reads.py the variables that their code names, and opened_files.py the files that it reads.
"""

from fastbatch.data.changes.scan import QUICK, THOROUGH, Memo, Scan

__all__ = ["QUICK", "THOROUGH", "Memo", "Scan"]
