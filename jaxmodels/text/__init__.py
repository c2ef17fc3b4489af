"""From text to tokens, in the same way for inference and for training.

A chat goes through `conversation` (check it), `special_tokens` (escape what it spells),
`template` (render it) and `turns` (find the answers). `chat.ChatEncoder` drives those four, and
`replies` goes the other way, from generated tokens to a message.
"""
