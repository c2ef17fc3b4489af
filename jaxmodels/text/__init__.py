"""From text to tokens, in the same way for inference and for training.

A chat goes through `conversation` (check it), `special_tokens` (escape what it spells), `fitting`
(adapt it to the template), `template` (render it) and `turns` (find the answers).
`chat.ChatEncoder` drives those, with what `probes` has found out about the template. `decoding` and
`replies` go the other way, from generated tokens to a message.
"""
