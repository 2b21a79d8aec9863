"""SGLang's class of the HTTP process."""

from sglang.srt.managers.tokenizer_manager import TokenizerManager as TokenizerManager
