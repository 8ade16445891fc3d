"""A pinned name must keep working. Change its line only in ways that every existing call survives."""

import importlib

import pytest

from maint import api

MODULES = sorted({api.parse(pin)[0] for pin in api.pinned()})


def test_every_pinned_name_and_signature_is_as_in_the_code():
    assert [api.as_in_the_code(pin) for pin in api.pinned()] == api.pinned()


@pytest.mark.parametrize("module", MODULES)
def test_a_public_module_exports_what_is_pinned_and_no_more(module):
    names = {name for home, name in map(api.parse, api.pinned()) if home == module and "." not in name}
    assert set(importlib.import_module(module).__all__) == names


@pytest.mark.parametrize("name", ["no_such_function()", "QuantizedTensor.no_such_member"])
def test_a_lost_name_is_noticed(name):
    with pytest.raises(AttributeError, match="no_such"):
        api.as_in_the_code(f"tl_blockscaled:{name}")
