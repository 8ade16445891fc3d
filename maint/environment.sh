# What the scripts that make a Python environment share. A script sources this, and then sets `venv`.
# PYTHON names the interpreter to make an environment from.

torch=torch==2.13.0

fail() {
  echo "maint/$(basename "$0"): $*" >&2
  exit 1
}

# Makes $venv anew, with nothing in it.
make_environment() {
  local candidates=(python3 python3.13 python3.12 python3.11 python)
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$candidate" -I -m venv --clear "$venv"
      return
    fi
  done
  fail "tried ${candidates[*]}, and none is Python 3.11 or newer with its venv module; name one in PYTHON"
}

pip_install() {
  "$venv/bin/python" -I -m pip install --disable-pip-version-check "$@" >>"$venv/pip.log" 2>&1 || {
    tail -n 15 "$venv/pip.log" >&2
    fail "pip failed, and its whole log is $venv/pip.log; run the same command to try again"
  }
}

# Adds NVIDIA's compiler to an environment that has the package, unless the machine has one that will do.
# The arguments install the extra `nvcc`. Of all architectures, sm_110a needs the newest compiler.
ensure_nvcc() {
  "$venv/bin/python" -I -c 'from tl_blockscaled.toolchain.nvcc import find_nvcc; find_nvcc("sm_110a")' 2>/dev/null ||
    pip_install "$torch" "$@" 'cuda-toolkit==13.0.*'
}
