"""The APIs that generate. Each is a translation of its body to ours, and of updates to its reply.

reply        what every reply does, and blocks the parts that all but the first are made of
completions  /v1/completions
chat         /v1/chat/completions, whose body is the inner request of the next two
responses    /v1/responses, with its body and its store
anthropic    /v1/messages, with its body
"""
