"""SGLang's command line."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from sglang.srt import server_args
from sglang.srt.arg_groups import choices, overrides
from sglang.srt.server_args import ServerArgs

add_server_flags: Callable[[ArgumentParser], None] = server_args.ServerArgs.add_cli_args
from_parsed_flags: Callable[[Namespace], ServerArgs] = server_args.ServerArgs.from_cli_args
prepare_server_args: Callable[[list[str]], ServerArgs] = server_args.prepare_server_args
# The flags with the values that SGLang has worked out for those that were left out.
resolved: Callable[[ServerArgs], ServerArgs] = overrides.resolving_view
add_attention_backend_choices: Callable[[list[str]], None] = choices.add_attention_backend_choices
