"""The strict base of every config."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator
from typing_extensions import Self

from .errors import ConfigError, unknown_name


class Config(BaseModel):
    """Frozen options. An unknown key or a bad value raises `ConfigError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, /, **options: Any) -> None:
        with _explained(type(self)):
            super().__init__(**options)

    # Nested configs then bypass __init__, so that an error is explained once, with its whole path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def model_validate(cls, obj: Any, **kwargs: Any) -> Self:
        with _explained(cls):
            return super().model_validate(obj, **kwargs)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, options: Any) -> Any:
        if isinstance(options, dict) and not cls._keeps_unknown_keys():
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for key in options:
                if key not in known:
                    raise ValueError(unknown_name("option", key, known))
        return options

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_true_as_a_number(cls, value: Any, validate: Any) -> Any:
        """pydantic reads it as 1, so `dropout: on` would drop everything. False is a fair way to say 0."""
        checked = validate(value)
        if value is True and type(checked) in (int, float):
            raise ValueError("it is true, but should be a number")
        return checked

    @classmethod
    def _keeps_unknown_keys(cls) -> bool:
        return False

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some options changed. Options that were never set stay unset."""
        return type(self)(**stated(self) | changes)

    def to_dict(self) -> dict[str, Any]:
        """peft reads a model's config through this method when it merges or saves adapters."""
        return self.model_dump(mode="json")


def stated(config: Config, *, without: Collection[str] = ()) -> dict[str, Any]:
    """The options that were set, as keywords for a constructor."""
    return {name: value for name, value in config if name in config.model_fields_set and name not in without}


@contextmanager
def _explained(config: type[Config]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        # An item that fails also leaves its tuple too short, or is tried as the tuple that a union allows.
        causes = [problem for problem in error.errors() if problem["type"] not in ("too_short", "tuple_type")]
        problems = dict.fromkeys(map(_explain, causes or error.errors()))
        raise ConfigError(f"{config.__name__}: {'; '.join(problems)}") from None


def _explain(problem: Any) -> str:
    # A union adds the names of its members, such as "tuple[int, ...]", to the path.
    steps = [str(step) for step in problem["loc"]]
    path = ".".join(s for s in steps if s.replace("_", "").isalnum() and s not in ("int", "float", "bool"))
    if problem["type"] == "missing":
        return f"{path} is required"
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"{path}: {reason}" if path else reason
    return f"{path or 'the config'} is {problem['input']!r:.80}, but {problem['msg'].removeprefix('Input ')}"
