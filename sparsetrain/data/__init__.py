"""Turn the text or the token ids that a user names into batches. Internal.

The modules, in the order in which text passes through them:

    settings        the `data` section of a config
    sources         a name becomes a `data_source.DataSource`: local files, `token_files` or `hub`
    file_choice     a folder or a glob becomes a list of files
    file_states     a file's hash, and whether it has changed
    documents       a file becomes `records`' pieces: text, chats or rows of ids
    tokenizer       load a tokenizer, or train one
    tokens          pieces become segments, by the rule in `special_tokens`
    tokenizing      segments become ids, in resumable shards, on the processes of `workers`
    token_cache     the ids on disk
    mixture         arrays of ids become shuffled, weighted batches
    corpus          the entry points, which run these steps for training, calibration and evaluation
    rows            a source as the rows that papers evaluate on

To read a new file type, add a reader function and a line to `documents.FILE_TYPES`. To read from a
new kind of source, add a `DataSource` subclass, and its finder to `sources.SOURCE_FINDERS`.
"""
