"""WebDataset shards.

We index the tars ourselves. The webdataset package reads them only from front to back and keeps no position,
so a run could neither resume at its batch nor give all ranks equally many; and it ends silently at a cut.
"""
