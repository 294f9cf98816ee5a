"""A made-up vocabulary of any size, for models with seeded weights."""

import itertools
import string
from pathlib import Path

import gguf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
SPACE = "Ġ"
FIRST_WORD = 257


class Vocabulary:
    """An end token, the bytes, and then every word of one letter, of two, and so on."""

    def __init__(self, size: int) -> None:
        spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
        words = (SPACE + "".join(letters) for letters in itertools.chain.from_iterable(spellings))
        singles = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        self.tokens = list(itertools.islice(itertools.chain(singles, words), size))
        self.merges = [(word[:-1], word[-1]) for word in self.tokens[FIRST_WORD:]]

    def save(self, folder: Path) -> None:
        tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(self.tokens)}, self.merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(self.tokens)
        writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(self.tokens) - 1))
        writer.add_token_merges([" ".join(pair) for pair in self.merges])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)
        writer.add_add_bos_token(False)
