"""The grammar that a request's options ask for, in llguidance's dialect of Lark.

replies       the whole reply: a free thought, and then JSON, a call, or free text and calls
arguments     a call's arguments, in the model's own syntax
json_schemas  a schema as llguidance takes it
lark          the rules that those write
"""
