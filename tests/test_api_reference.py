import dataclasses
import inspect

import api_reference

EXPORTS = {
    name: value
    for exports in api_reference.list_exports().values()
    for name, value in exports.items()
}


def test_api_reference_is_up_to_date():
    assert api_reference.OUTPUT_PATH.read_text("utf-8") == api_reference.generate_reference()


def test_exported_functions_document_arguments_and_result():
    undocumented = []
    for name, function in EXPORTS.items():
        if inspect.isfunction(function):
            docstring = inspect.getdoc(function)
            signature = inspect.signature(function)
            missing = signature.parameters.keys() - api_reference.parse_entries(docstring).keys()
            undocumented += [f"{name}({parameter})" for parameter in missing]
            if signature.return_annotation is not None and "\nReturns:" not in docstring:
                undocumented.append(f"the result of {name}")
    assert not undocumented


def test_exported_classes_document_fields_and_members():
    undocumented = []
    for name, cls in EXPORTS.items():
        if inspect.isclass(cls):
            fields = getattr(cls, "_fields", ())
            if dataclasses.is_dataclass(cls):
                fields = [field.name for field in dataclasses.fields(cls)]
            descriptions = api_reference.get_field_descriptions(cls)
            undocumented += [f"{name}.{field}" for field in fields if field not in descriptions]
            members = api_reference.list_members(cls).items()
            undocumented += [f"{name}.{key}" for key, value in members if not inspect.getdoc(value)]
    assert not undocumented
