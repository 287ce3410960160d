"""A tokenizer for the tiny models, built offline: one token for each character."""

import string

import tokenizers
import transformers as hf

SPECIAL = ["<pad>", "<s>", "</s>"]
# Three characters make way for the special tokens. They are read as "?", as is all that is not ASCII.
CHARACTERS = [c for c in " \n" + string.digits + string.ascii_letters + string.punctuation if c not in "`~^"]

DEFAULT = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content or '' }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tiny_tokenizer(template=DEFAULT, adds_bos=False):
    """`template=None` has no chat template. With `adds_bos`, plain text starts with `<s>`, as Llama's does."""
    vocabulary = {token: index for index, token in enumerate(SPECIAL + CHARACTERS)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="?"))
    core.decoder = tokenizers.decoders.Fuse()
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )
