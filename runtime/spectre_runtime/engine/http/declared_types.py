"""Holds values to the types that a class of SGLang's declares, whatever its fields are."""

from collections.abc import Mapping
from typing import Any, get_type_hints

import msgspec
from pydantic import TypeAdapter, ValidationError


class DeclaredTypes:
    def __init__(self, declaring: type, prefix: str = "", **other_types: Any) -> None:
        """`other_types` are for the fields that SGLang converts before they have their type."""
        self._types = get_type_hints(declaring, include_extras=True) | other_types
        self._prefix = prefix
        self._adapters: dict[str, TypeAdapter[Any]] = {}

    def conform_attributes(self, request: object) -> None:
        given = vars(request)
        given |= self.conformed({name: given[name] for name in given.keys() & self._types.keys()})

    def conformed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Raises ValueError, with the field's name. None stands for a default."""
        if unknown := values.keys() - self._types.keys():
            raise ValueError(f"There is no field {self._prefix}{min(unknown)!a:.80}. Leave it out.")
        return {k: v if v is None else self._conformed(k, v) for k, v in values.items()}

    def _conformed(self, name: str, value: Any) -> Any:
        if name not in self._adapters:
            self._adapters[name] = TypeAdapter(self._types[name])
        try:
            # 5.0 passes for 5 and 1 for true, as in SGLang. Text passes for no number.
            typed = self._adapters[name].validate_python(value, strict=isinstance(value, str))
            msgspec.msgpack.encode(typed, enc_hook=lambda _: None)
            # SGLang's messages quote a whole number as it was sent.
            return value if type(value) is int and type(typed) is float else typed
        except ValidationError as error:
            why = error.errors()[0]["msg"]
        except (OverflowError, UnicodeEncodeError, RecursionError):
            why = "Use whole characters, numbers of at most 64 bits, and little nesting"
        raise ValueError(f"{self._prefix}{name} cannot be {value!a:.80}. {why}.")
