"""Training methods, independent of both the training loop and the detector family."""

from importlib import import_module

from divalign_cli.errors import InputError
from divalign_cli.objectives.base import Losses, Objective, ValidationContext

__all__ = ["Losses", "Objective", "ValidationContext", "get_objective_class"]


def get_objective_class(method: str) -> type[Objective]:
    """Return the `Objective` subclass in the `methods/` module that `method` names.

    `method` must be a valid value of `Settings.method`.
    """
    module = import_module(f"{__name__}.methods.{method.replace('-', '_')}")
    definitions = [
        value
        for value in vars(module).values()
        if getattr(value, "__module__", None) == module.__name__
    ]
    objective_classes = [
        definition
        for definition in definitions
        if isinstance(definition, type) and issubclass(definition, Objective)
    ]
    if len(objective_classes) != 1:
        raise InputError(
            f"{module.__file__} must define exactly one Objective subclass, "
            f"but defines {len(objective_classes)}."
        )
    return objective_classes[0]
