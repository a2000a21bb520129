"""The `fastbatch` command. main.py parses the arguments, and calls finetune.py or predict.py.

finding.py lists a folder's images, layouts.py or labels.py gives each its class, and checking.py decodes them once.
images.py makes a `Split` of that, which a learner from learners.py reads through viewing.py. report.py shows the
result. labels.py reads its table with tables.py and columns.py.
"""
