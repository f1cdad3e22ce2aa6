"""An OpenAI-compatible server for one model, on `transformers`' server and continuous batching.

`server.py` starts it, with the defaults of `gpu_settings.py`. `app.py` guards the routes,
`schema.py` checks a request's body, and `engine.py` adds the request to the running batch.
"""
