"""The `fastbatch` command. main.py parses the arguments of arguments.py, and calls finetune.py or predict.py.

finding.py lists a folder's images, layouts.py or labels.py gives each its class, and checking.py decodes them once.
images.py makes a `Split` of that, which loaders.py reads through viewing.py for a learner from models.py. report.py
shows the result. labels.py reads its table with tables.py, columns.py and matching.py.
"""
