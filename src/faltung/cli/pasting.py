"""Commands whose arguments may hold another tool's command line, pasted without quotes."""

from collections import deque
from itertools import islice
from typing import Any

from typer.core import TyperCommand


class PastingCommand(TyperCommand):
    """Whatever is not one of the command's own options is part of its argument."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name: not getattr(option, "is_flag", False)
            for option in self.get_params(ctx)
            if option.param_type_name == "option"  # In older Typers, --help is no `TyperOption`.
            for name in (*option.opts, *option.secondary_opts)
        }
        ours: list[str] = []
        pasted: list[str] = []
        words = deque(args)
        while words:
            word = words.popleft()
            name, equals, _ = word.partition("=")
            if word == "--":
                pasted, words = [*pasted, *words], deque()
            elif name not in takes_value or _is_foreign(word, list(islice(words, 1))):
                pasted.append(word)
            elif takes_value[name] and not equals:
                if not words:
                    return super().parse_args(ctx, [word])  # It reports the missing value.
                ours += [word, words.popleft()]
            else:
                ours.append(word)
        return super().parse_args(ctx, [*ours, "--", *pasted] if pasted else ours)


def _is_foreign(word: str, following: list[str]) -> bool:
    """Two names clash: benchdnn's --batch takes a file, and MIOpenDriver's --verify a value."""
    if word.startswith("--batch="):
        return not word.removeprefix("--batch=").lstrip("-").isdecimal()
    return word == "--verify" and following in (["0"], ["1"])
