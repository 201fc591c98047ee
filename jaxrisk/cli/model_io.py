"""Loads the model that a command names, and protects its files from the command's outputs."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxrisk.cli.formatting import Summary
from jaxrisk.cli.options import ModelOptions, select_specified_options
from jaxrisk.core.errors import build_unknown_name_error
from jaxrisk.io.config import parse_override

if TYPE_CHECKING:
    from jaxrisk.envs.log import TransitionLog
    from jaxrisk.envs.model import Model
    from jaxrisk.evaluation.evaluate import UserPolicy
    from jaxrisk.io.outputs import OutputSet

POLICY_HELP = "A policy file, or a function as module:object."


def load_and_summarize_model(options: ModelOptions) -> tuple["Model", Summary]:
    """Return the model, and the summary entries that describe it. A log is rejected."""
    from jaxrisk.envs.model import Model

    source, summary = load_and_summarize_source(options)
    return Model.from_problem(source), summary


def load_and_summarize_source(options: ModelOptions) -> tuple["Model | TransitionLog", Summary]:
    """Return the model or the log, and the summary entries that describe it."""
    from jaxrisk.cli.summaries import summarize_assumptions, summarize_log, summarize_model
    from jaxrisk.io.load import open_source

    settings = select_specified_options(options)
    for override in settings.pop("overrides", []):
        for key, value in parse_override(override).items():
            settings[key.removeprefix("problem.")] = value
    if settings.pop("from_log", False):
        from jaxrisk.io.logs import from_log

        known_names = inspect.signature(from_log).parameters
        for name in settings.keys() - known_names:
            raise build_unknown_name_error("setting of a log", name, list(known_names))
        log = from_log(**settings)
        return log, summarize_log(log)
    source = open_source(settings.pop("source"))
    model = source.load(**settings)
    return model, summarize_model(model) | summarize_assumptions([model], source.ignored_columns)


def open_policy(source: str | None, model: "Model | TransitionLog") -> "UserPolicy":
    """Return the policy that the option --policy names, or None if it is not set."""
    from jaxrisk.io.policies import load_policy
    from jaxrisk.io.user_code import import_object, is_object_reference

    if source is None:
        return None
    is_function = is_object_reference(source) and not Path(source).is_file()
    return import_object(source) if is_function else load_policy(source, model)


def prepare_outputs(
    output_directory: Path,
    command_name: str,
    file_names: Sequence[str],
    model_options: ModelOptions,
    policy_source: str | None = None,
) -> "OutputSet":
    """Return a command's output set, after checking that it can be written.

    Raises:
      InputError: If the directory is not writable, or one of `file_names` would replace an input
        of the command or another file of the user's.
    """
    from jaxrisk.io.outputs import OutputSet

    inputs = model_options.source, model_options.start, policy_source
    input_paths = [Path(path) for path in inputs if path]
    outputs = OutputSet(output_directory, command_name, file_names, input_paths)
    outputs.check_writable()
    return outputs
