"""Reading the data in a pickle, within bounds on time and memory, and running none of its code.

Restricting `pickle.Unpickler` isn't enough for that. A few bytes can make it reserve gigabytes
for its memo, or hash a tuple so deeply nested that the process dies.

So `unpickle` is a small interpreter of its own for pickle's stack machine, with only the opcodes
that a state dict needs. The source of `pickletools` documents each of them.
"""

import pickletools
from collections.abc import Callable
from itertools import islice
from typing import IO, Any

MAX_BYTES = 2**24
_MAX_STEPS = 2_000_000  # a tensor takes about 30

# Opcodes that push their argument.
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG1", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# Opcodes that take this many items from the stack. Others take those above the last mark, or none.
_ITEM_COUNTS = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}

Unpickled = Any  # whatever a file says, so nothing about it can be trusted


class Damage(Exception):
    """What is wrong with a file, in words that its user can be shown."""


def unpickle(
    file: IO[bytes],
    resolve: Callable[[str, str], Unpickled],
    persistent: Callable[[Unpickled], Unpickled],
) -> Unpickled:
    """The next value in `file`. Sets become lists, and objects' attributes are passed over.

    `resolve` gives a stand-in for each module and name that the pickle asks for. Only those
    stand-ins are ever called. `persistent` gives the value for a reference to data outside the
    pickle. Damaged input can raise any exception.
    """
    stack: list[Unpickled] = []
    below_marks: list[list[Unpickled]] = []  # the stack as it was at each open mark
    memo: dict[int, Unpickled] = {}
    argument: Unpickled
    for opcode, argument, _ in islice(pickletools.genops(file), _MAX_STEPS):
        name = opcode.name
        # First take the opcode's items off the stack, in the order in which they were pushed.
        if pickletools.markobject in opcode.stack_before:
            items = stack
            stack = below_marks.pop()
        else:
            items = [stack.pop() for _ in range(_ITEM_COUNTS.get(name, 0))][::-1]
        match name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET":
                stack.append(tuple(items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                dict.update(stack[-1], plain_dict(zip(items[::2], items[1::2], strict=True)))
            case "MARK":
                below_marks.append(stack)
                stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                module, member = argument.split(" ")
                stack.append(resolve(text(module), text(member)))
            case "STACK_GLOBAL":
                module, member = stack.pop(-2), stack.pop()
                stack.append(resolve(text(module), text(member)))
            case "REDUCE":
                function, arguments = stack.pop(-2), stack.pop()
                stack.append(function(*arguments[:8]))  # no stand-in needs more
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "BUILD":  # it would set an object's attributes
                stack.pop()
            case "PROTO" | "FRAME":
                pass
            case "STOP":
                return stack.pop()
            case _:
                raise Damage(f"its pickle has the unexpected instruction {name}")
    raise Damage("its pickle is too long")


def plain_dict(pairs: Unpickled = ()) -> dict[str, Unpickled]:
    """A dict of the pairs whose keys are strings. Hashing any other key could take for ever."""
    return {key: value for key, value in pairs if isinstance(key, str)}


def text(value: Unpickled) -> str:
    """`value`, if it is safe to look up and to show."""
    if not isinstance(value, str) or len(value) > 1000:
        raise Damage("its pickle has something else where a name belongs")
    return value
