"""The pair check: drafts travel as token ids, so both models must mean the same by them.

Only the learned vocabulary has to match. A padded table or an added special token can cost a
rejected draft, and can never change an answer.

The files are read directly. transformers would run a tiktoken model's own code, and it decodes
Mistral's tokens to text, which merges those that are parts of a character.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from spectre_runtime.deploy.models.files import Model, read_json
from spectre_runtime.errors import UsageError

# tokenizer.json spells a byte as itself if it is printable, or else as a letter from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_BYTE_SPELLINGS = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}
_SPECIAL = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True)
class Vocabulary:
    model: str
    tokens: dict[int, str]  # in the order of their ids

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([*self.tokens.items()]).encode()).hexdigest()[:32]


def read_vocabulary(model: Model) -> Vocabulary:
    try:
        # Special tokens ahead of the learned ones are in some formats and not in others.
        by_id = sorted(_tokens(model.folder).items())
        tokens = dict(dropwhile(lambda entry: _SPECIAL.fullmatch(entry[1]), by_id))
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError, OSError):
        tokens = None
    if not tokens:
        raise UsageError(
            f"{model.name} has no readable tokenizer. Its folder needs tokenizer.json, "
            "vocab.json, tekken.json, tokenizer.model or a tiktoken file."
        )
    return Vocabulary(model.name, tokens)


def check_pair(target: Vocabulary, drafter: Vocabulary) -> None:
    if target.tokens == drafter.tokens:
        return
    ids = target.tokens.keys() | drafter.tokens.keys()
    differing = [i for i in ids if target.tokens.get(i) != drafter.tokens.get(i)]
    first = min(differing)
    ours, theirs = (
        repr(side.tokens[first]) if first in side.tokens else "unused" for side in (target, drafter)
    )
    raise UsageError(
        f"{drafter.model} cannot draft for {target.model}: their tokenizers differ in "
        f"{len(differing)} of {len(ids)} token ids (id {first} is {ours} to the target and "
        f"{theirs} to the drafter). Choose a drafter from the target's family."
    )


def _tokens(folder: Path) -> dict[int, str]:
    if (path := folder / "tokenizer.json").is_file():
        vocab = read_json(path)["model"]["vocab"]
        if isinstance(vocab, dict):
            return {int(i): token for token, i in vocab.items()}
        return {i: entry[0] for i, entry in enumerate(vocab)}  # Unigram: pieces with scores
    if (path := folder / "vocab.json").is_file():
        return {int(i): token for token, i in read_json(path).items()}
    for path in sorted(folder.glob("*tiktoken*")):
        if path.suffix in (".tiktoken", ".model"):
            rows = map(str.split, path.read_text().splitlines())
            return {int(row[1]): _spelled(row[0]) for row in rows if row}
    if (path := folder / "tekken.json").is_file():  # Mistral's ids begin after its special tokens
        tekken = read_json(path)
        first, end = (
            tekken["config"][f"default_{n}"] for n in ("num_special_tokens", "vocab_size")
        )
        learned = tekken["vocab"][: end - first]
        return {first + row["rank"]: _spelled(row["token_bytes"]) for row in learned}
    if (path := folder / "tokenizer.model").is_file():
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(model_file=str(path))
        return {i: pieces.id_to_piece(i) for i in range(pieces.get_piece_size())}
    return {}


def _spelled(encoded: str) -> str:
    """A token in base64, as tokenizer.json spells it."""
    return base64.b64decode(encoded).decode("latin-1").translate(_BYTE_SPELLINGS)
