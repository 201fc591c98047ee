"""The Typer application, and the decorator that adds a command to it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import typer

Command: TypeAlias = Callable[..., None]

app = typer.Typer(
    help="Find the policy with the highest expected return subject to constraints on risk.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print(f"jaxrisk {importlib.metadata.version('jaxrisk')}")
        raise typer.Exit


@app.callback()
def _accept_version(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def register_command(name: str) -> Callable[[Command], Command]:
    """Return a decorator that registers a function as the command `name`.

    The function's docstring is the help text. A parameter whose annotation is a dataclass is an
    option group: every field becomes an option, and the function receives one instance. JAX is
    configured just before the function runs.
    """

    def register(command: Command) -> Command:
        app.command(name)(_wrap_command(command))
        return command

    return register


def _wrap_command(command: Command) -> Command:
    """Return the callback for Typer, whose signature has the fields of the option groups."""
    groups: dict[str, type] = {}
    flat_parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        annotation = parameter.annotation
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            groups[parameter.name] = annotation
            flat_parameters.extend(inspect.signature(annotation).parameters.values())
        else:
            flat_parameters.append(parameter)

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        from jaxrisk.cli.jax_config import configure_jax

        configure_jax()
        group_arguments = {}
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in dataclasses.fields(group)}
            group_arguments[name] = group(**values)
        command(**group_arguments, **arguments)

    vars(run_command)["__signature__"] = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    )
    run_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in flat_parameters
    }
    return run_command
