"""One kernel may import the C++ of any macros together."""

import importlib
import pkgutil
import re
import subprocess
from collections import Counter

import pytest

from tl_blockscaled import macros
from tl_blockscaled.toolchain.tools import find_cxx


@pytest.mark.parametrize("vendor", ["-U__HIP__", "-D__HIP__"])
def test_no_two_modules_define_the_same_function(vendor):
    modules = (
        importlib.import_module(each.name)
        for each in pkgutil.walk_packages(macros.__path__, f"{macros.__name__}.")
    )
    values = (value for module in modules for value in vars(module).values())
    text = "".join(each for each in values if isinstance(each, str) and each.startswith("#ifndef"))
    command = [find_cxx(), "-E", "-P", "-x", "c++", vendor, "-"]
    expanded = subprocess.check_output(command, input=re.sub("#include.*", "", text), text=True)
    counts = Counter(re.findall(r"__device__[^(;{]* (bs_\w+)\(", expanded))
    assert "bs_select_bits" in counts
    assert [name for name, count in counts.items() if count > 1] == []
