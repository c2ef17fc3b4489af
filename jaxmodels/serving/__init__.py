"""The HTTP server: OpenAI's and Anthropic's APIs, over an engine.

Two threads share the work. The event loop reads and checks requests and writes replies, and the
worker alone uses the devices. A chat request takes this path:

    app         the route, and who may use it (access)
    parsing     bytes to a body, whose fields are in protocol
    apis        another API's body to a chat's
    intake      the body to the engine's requests; schemas and pictures are tried in a sandbox
    dispatcher  hands those to the worker, and routes its results back
    worker      steps the engine
    apis        updates to JSON, which connection sends whole or as a stream

`server` puts them together. `embeddings` and `reranking` take the place of intake and apis
for their routes.
"""
