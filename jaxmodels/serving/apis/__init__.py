"""The APIs that generate. Each is a translation of its body to ours, and of updates to its reply.

reply        what every reply does
blocks       a chat's pieces as thoughts, texts and calls that open, grow and close
translation  what the bodies that become a chat's share
completions  /v1/completions
chat         /v1/chat/completions, whose body is the inner request of the next two
responses    /v1/responses, with its body and its store
anthropic    /v1/messages, with its body
"""
