"""Has a server's model answer chats by a script, as far as the request's own masks allow it."""

import numpy as np

from jaxmodels.engine.sequence import Sequence

END = "<|im_end|>"


def calling(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


# By the text of the last message.
SCRIPTS = {
    "Sky?": "<think>\nair\n</think>\n\nBlue. Q: more",
    "Blue": ", mostly.",
    "Oslo?": "<think>\nAsk.\n</think>\n\nLet me look.\n" + calling("Oslo"),
    "Snow in Oslo": "<think>\nAnd Lima.\n</think>\n\n" + calling("Lima"),
    "Snow in Lima": "It snows.",
    "Both?": calling("Oslo") + "\n" + calling("Lima"),
    "Rome?": calling("Rome"),
    "Broken?": calling('Oslo", oops'),
    "Light?": '<think>\nOn.\n</think>\n\n{"on": true}',
}


def install():
    construct, allowed_tokens = Sequence.__init__, Sequence.allowed_tokens

    def with_script(self, request, tokenizer, **options):
        construct(self, request, tokenizer, **options)
        chat = request.prompt.chat
        text = chat and SCRIPTS.get(chat.conversation.messages[-1]["content"], "Yes.") + END
        self.script = text and tokenizer.encode(text, add_special_tokens=False)
        self.end = tokenizer.convert_tokens_to_ids(END)

    def following_script(self, number, vocab_size):
        """Once a mask has turned it from its script, it ends as soon as it may."""
        mask = allowed_tokens(self, number, vocab_size)
        if not self.script:
            return mask
        is_on_script = self.new_ids() == self.script[: self.answer_length]
        token = self.script[number] if is_on_script and number < len(self.script) else self.end
        only = np.packbits(np.arange(vocab_size) == token, bitorder="little")
        return only if mask is None or (mask & only).any() else mask

    Sequence.__init__, Sequence.allowed_tokens = with_script, following_script
