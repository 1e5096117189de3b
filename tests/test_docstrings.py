"""Each exported class and function has a docstring, with an example that runs."""

import dataclasses
import doctest
import inspect
import sys

import pytest

from support.checkout import ROOT
from support.exports import EXPORTS
from support.scores import skip_java


def has_docstring(value):
    """Of its own: not inherited, nor the signature that a dataclass or a NamedTuple is given."""
    text = value.__doc__ or ""
    return bool(text.strip()) and not text.startswith(f"{value.__name__}(")


def needs_example(value):
    """All do but exceptions, and records without methods."""
    if not inspect.isclass(value):
        return True
    if dataclasses.is_dataclass(value) or issubclass(value, tuple):
        return any(
            name[0] != "_" and inspect.isroutine(getattr(value, name)) for name in vars(value)
        )
    return not issubclass(value, BaseException)


def examples(value, name):
    """With those of its methods. They see the names of the module that defines it."""
    module = sys.modules[value.__module__]
    return [test for test in doctest.DocTestFinder().find(value, name, module) if test.examples]


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_is_documented_and_its_examples_run(name, monkeypatch):
    value, report = EXPORTS[name], []
    assert has_docstring(value), f"{name} has no docstring"
    tests = examples(value, name)
    assert tests or not needs_example(value), f"{name} has no example"
    monkeypatch.chdir(ROOT)
    skip_java(monkeypatch)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failures = sum(runner.run(test, out=report.append).failed for test in tests)
    assert not failures, "".join(report)


def test_a_generated_docstring_does_not_count_and_a_method_calls_for_an_example():
    record = dataclasses.make_dataclass("Record", ["field"])
    active = dataclasses.make_dataclass("Active", ["field"], namespace={"act": lambda self: None})
    assert not has_docstring(record)
    assert (needs_example(record), needs_example(active)) == (False, True)
