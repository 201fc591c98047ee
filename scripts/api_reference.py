"""Generates docs/api.md from the docstrings of the public interface."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import jaxrisk
from jaxrisk.algorithms.registry import ALGORITHMS
from jaxrisk.core.settings import list_settings
from jaxrisk.io.load import PROBLEMS
from jaxrisk.objectives.parse import list_objective_names, make_objective

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Yields):\n((?:\n?  .*\n?)+)", re.MULTILINE)
ENTRY = re.compile(r"^  (\*{0,2}\w+): (.*(?:\n\n?    .*)*)", re.MULTILINE)
COMPARISONS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def list_exports():
    """Return the public classes and functions of each public module, by name."""
    exports = {}
    for module in (jaxrisk, jaxrisk.algorithms, jaxrisk.measures):
        names = getattr(module, "__all__", None) or sorted(vars(module))
        members = {name: getattr(module, name) for name in names if not name.startswith("_")}
        exports[module.__name__] = {
            name: value for name, value in members.items() if callable(value)
        }
    # The presets that jaxrisk exports again are listed with the other presets.
    for name in exports["jaxrisk.algorithms"]:
        exports["jaxrisk"].pop(name, None)
    return exports


def list_members(cls):
    """Return the public methods and properties that `cls` defines or inherits from jaxrisk."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("jaxrisk."):
            for name in vars(base):
                value = getattr(cls, name, None)
                is_member = (
                    inspect.isfunction(value)
                    or inspect.ismethod(value)
                    or isinstance(value, property)
                )
                if is_member and (not name.startswith("_") or name == "__call__"):
                    members[name] = value
    return members


def parse_entries(text):
    """Return the `name: description` entries in the Args and Attributes of a docstring."""
    bodies = [body for title, body in SECTION.findall(text) if title in ("Args", "Attributes")]
    return {
        name.lstrip("*"): " ".join(entry.split())
        for body in bodies
        for name, entry in ENTRY.findall(body)
    }


def get_field_descriptions(cls):
    """Return the description of each attribute of `cls`, including those of its base classes."""
    descriptions = {}
    for base in reversed(cls.__mro__):
        descriptions |= parse_entries(inspect.cleandoc(base.__doc__ or ""))
    return descriptions


def format_docstring(value):
    def format_section(match):
        title, body = match.groups()
        entries = ENTRY.findall(body) if title != "Returns" else []
        if not entries:
            return f"**{title}:** {' '.join(body.split())}\n"
        items = "".join(f"- `{name}`: {text}\n" for name, text in entries).replace("\n    ", "\n  ")
        return f"**{title}:**\n\n{items}"

    return SECTION.sub(format_section, inspect.getdoc(value) or "").strip()


def format_signature(name, value):
    if (
        isinstance(value, property)
        or inspect.isabstract(value)
        or getattr(value, "_is_protocol", False)
    ):
        return name
    if inspect.isclass(value) and issubclass(value, Exception):
        return name
    is_dataclass = inspect.isclass(value) and dataclasses.is_dataclass(value)
    signature = inspect.signature(value.__init__ if is_dataclass else value)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.name != "self":
            is_literal = isinstance(parameter.default, bool | int | float | str | None)
            is_shown = is_literal or parameter.default in ((), parameter.empty)
            default = parameter.default if is_shown else ...
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return name + str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def format_export(name, value):
    blocks = [f"### {name}", f"`{format_signature(name, value)}`", format_docstring(value)]
    if inspect.isclass(value):
        for member_name, member in list_members(value).items():
            function = member.fget if isinstance(member, property) else member
            owner = function.__qualname__.partition(".")[0]
            # A member that an exported base class documents is listed only there.
            is_documented_here = function.__doc__ and (owner == name or not _is_exported(owner))
            if is_documented_here:
                blocks += [
                    f"#### `{format_signature(f'{name}.{member_name}', member)}`",
                    format_docstring(member),
                ]
    return "\n\n".join(blocks)


def format_range(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return ", ".join(f'"{choice}"' for choice in typing.get_args(annotation))
    if typing.get_origin(annotation) is typing.Annotated:
        base, *constraints = typing.get_args(annotation)
        bounds = [
            f"{symbol} {getattr(constraint, key):,}"
            for constraint in constraints
            for key, symbol in COMPARISONS.items()
            if abs(getattr(constraint, key, float("inf"))) != float("inf")
        ]
        return " ".join([base.__name__, ", ".join(bounds)]).strip()
    if members := typing.get_args(annotation):
        return " or ".join(format_range(member) for member in members if member is not type(None))
    return annotation.__name__


def list_component_settings():
    """Yield (key, component, field name) for each field of each preset that holds settings."""
    problems = [jaxrisk.load(name).problem for name in ("gamble", "portfolio")]

    def walk(component, prefix):
        names = {setting.name.partition(".")[0] for setting in list_settings(component)}
        for field in dataclasses.fields(component):
            value = getattr(component, field.name)
            if dataclasses.is_dataclass(value) and not isinstance(value, jaxrisk.Schedule):
                if not isinstance(value, jaxrisk.Objective):
                    yield from walk(value, f"{prefix}{field.name}.")
            elif field.name in names:
                yield prefix + field.name, component, field.name

    for factory in ALGORITHMS.values():
        for problem in problems:
            yield from walk(factory().on(problem), "")


def format_settings():
    rows = {}
    for key, component, name in list_component_settings():
        settings = {setting.name: setting for setting in list_settings(component)}
        value_range = (
            format_range(settings[name].annotation) if name in settings else "[Schedule](#schedule)"
        )
        description = get_field_descriptions(type(component))[name].replace("|", "\\|")
        rows.setdefault((key, value_range, description), {})[type(component).__name__] = None
    lines = ["| Key | Components | Range | Meaning |", "|---|---|---|---|"]
    for (key, value_range, description), owners in sorted(rows.items()):
        lines.append(f"| `{key}` | {', '.join(owners)} | {value_range} | {description} |")
    objective_lines = ["| `maximize` or `minimize` | Keys, each after `risk.` |", "|---|---|"]
    for name in list_objective_names():
        keys = ", ".join(f"`{key}`" for key in make_objective(name).settings)
        objective_lines.append(f"| `{name}` | {keys} |")
    return "\n\n".join(
        [
            "## Settings",
            "These are the keys of `configure`, `sweep` and config files. A schedule has the keys "
            "`KEY.scale`, `KEY.exponent` and `KEY.delay`.\n"
            "`jaxrisk list --algorithm NAME` prints an algorithm's defaults.",
            "\n".join(lines),
            "The objective's settings are the arguments of [VarianceLimit](#variancelimit), "
            "[SharpeRatio](#sharperatio), [VariancePenalty](#variancepenalty),\n"
            "[LeastVariance](#leastvariance) and [TailGoal](#tailgoal).",
            "\n".join(objective_lines),
        ]
    )


def generate_reference():
    """Return the text of docs/api.md."""
    blocks = [
        "# API reference",
        "`python scripts/api_reference.py` generates this page from the docstrings.",
    ]
    for module_name, exports in list_exports().items():
        blocks.append(f"## `{module_name}`")
        blocks += [format_export(name, value) for name, value in exports.items()]
    blocks += ["## Built-in problems", "Pass a name and any of its arguments to [load](#load)."]
    blocks += [format_export(name, factory) for name, factory in PROBLEMS.items()]
    return "\n\n".join([*blocks, format_settings()]) + "\n"


def _is_exported(name):
    return any(name in exports for exports in list_exports().values())


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), "utf-8")
