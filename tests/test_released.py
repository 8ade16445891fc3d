"""What the release at commit edf5b1a offered must keep working. Its lists in stored/ are never changed.

Its checkpoints and pickles are in checkpoints/test_stored.py, and its tuning file is in ops/test_autotune.py.
"""

import argparse
import ast
import json
from pathlib import Path

import pytest
import torch

from maint import api
from tl_blockscaled import cli
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.kernels import amd, sm120
from tl_blockscaled.tiling import Tile

STORED = Path(__file__).parent / "stored" / "edf5b1a"
GEMM_PARAMETERS = ["a_codes", "a_scales", "w_codes", "w_scales", "a_scale", "w_scale", "bias", "out"]


def lines_of(name):
    return (STORED / name).read_text(encoding="utf-8").splitlines()


def parameters_of(pin):
    """Gives the positional names in order, each name's default or None, and the kinds of `*` parameter."""
    given = ast.parse(f"def f{pin[pin.index('(') :]}: pass").body[0].args
    positional = [each.arg for each in (*given.posonlyargs, *given.args)]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    names = positional + [each.arg for each in given.kwonlyargs]
    texts = {name: default and ast.unparse(default) for name, default in zip(names, defaults, strict=True)}
    return positional, texts, {kind for kind in ("vararg", "kwarg") if getattr(given, kind)}


def takes_every_call(new, old):
    (order, defaults, stars), (old_order, old_defaults, old_stars) = map(parameters_of, (new, old))
    return (
        order[: len(old_order)] == old_order
        and all(name in defaults and text in (None, defaults[name]) for name, text in old_defaults.items())
        and all(text for name, text in defaults.items() if name not in old_defaults)
        and stars >= old_stars
    )


def flags_of(command):
    parser = argparse.ArgumentParser(add_help=False)
    cli._COMMANDS[command].add_arguments(parser)
    return {
        name: {
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": action.required,
            "choices": list(action.choices or ()),
        }
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def test_every_name_is_there_and_takes_every_call_that_it_took():
    today = {pin: api.as_in_the_code(pin) for pin in lines_of("public_api.txt")}
    assert [new for old, new in today.items() if "(" in old and not takes_every_call(new, old)] == []
    assert set(map(api.parse, today)) <= set(map(api.parse, api.pinned()))


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("f(a=0, b=1, d=3, *, c=2, e=4)", True),
        ("f(a, b=1, c=2)", True),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=0, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=2, e)", False),
    ],
)
def test_a_broken_signature_would_be_noticed(new, is_compatible):
    assert takes_every_call(new, "f(a, b=1, *, c=2)") == is_compatible


@pytest.mark.parametrize(("command", "old"), json.loads((STORED / "commands.json").read_bytes()).items())
def test_a_command_keeps_its_flags_their_defaults_and_their_choices(command, old):
    today = flags_of(command)
    assert not [name for name, flag in today.items() if flag["required"] and name not in old]
    for name, flag in old.items():
        assert set(flag["choices"]) <= set(today[name]["choices"]), name
        assert flag | {"choices": None} == today[name] | {"choices": None}, name


@pytest.mark.parametrize("schema", lines_of("operators.txt"), ids=lambda schema: schema.partition("(")[0])
def test_an_operator_that_exported_programs_name_keeps_its_schema(schema):
    old = torch._C.parse_schema(schema)
    operator = getattr(torch.ops.tl_blockscaled, old.name.partition("::")[2])
    assert operator.default._schema.is_backward_compatible_with(old)


def test_the_public_kernels_keep_the_order_of_their_parameters():
    def names(func):
        return [func.buffer_map[each].name for each in func.params]

    persistent = sm120.PersistentTile(find_atom("sm_120a", "nvfp4", "nvfp4"), blocks=8)
    wave = Tile(find_atom("gfx950", "mxfp4", "mxfp4"))
    assert names(sm120.gemm(sm120.GemmConfig(256, 1024))) == GEMM_PARAMETERS
    assert names(sm120.gemm(sm120.GemmConfig(256, 1024, tile=persistent))) == [*GEMM_PARAMETERS, "partials"]
    assert names(amd.gemm(amd.GemmConfig(wave, 256, 1024))) == [*GEMM_PARAMETERS, "partials"]
