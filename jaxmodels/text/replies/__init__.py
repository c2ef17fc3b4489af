"""From a reply's tokens to its message: the thought, the content and the tool calls.

No family has a parser of its own. The format is learned from the chat template, and is data:

    samples      has the template write made-up answers
    learning     finds in those how a thought and a content are marked
    call_syntax  and how a call is written
    formats      is what they find

A reply is then read as it grows, and comes out as `pieces`:

    marks        makes one character of each control token, so that text can't pose as one
    cursor       waits wherever more text could change what has been read
    reading      reads the thought and the content
    calls        reads a call, and `arguments` its arguments, with the types of `schemas`
    templated    takes their place if the tokenizer has a `response_template`

`parsing` has the way in, for the engine and for `jm.parse_reply`.
"""
