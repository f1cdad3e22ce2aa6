"""Turn the text that a user names into batches of token ids. Internal.

The modules, in the order in which text passes through them:

    settings    the `data` section of a config
    sources     a name becomes a source of documents: local files or a Hub dataset
    documents   a file becomes pieces of text
    tokenizer   load a tokenizer, or train one
    tokens      pieces of text become a cached, memory-mapped array of ids
    mixture     arrays of ids become shuffled, weighted batches
    corpus      the entry points, which run these steps for training, calibration and evaluation

To read a new file type, add a reader function and a line to `documents.FILE_TYPES`. To read from a
new kind of source, add a `DataSource` subclass, and its finder to `sources.SOURCE_FINDERS`.
"""
