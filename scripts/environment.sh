# Sourced by the other scripts. Activates the project's virtual environment, after installing whatever it lacks.
# It is .venv in the checkout, unless MOE_QUANT_VENV names another folder.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$(realpath -m "${MOE_QUANT_VENV:-$root/.venv}")
unset PYTHONDONTWRITEBYTECODE # Without cached bytecode, every start compiles thousands of vLLM's modules.

stamp="$venv/moe-quant-installed"
wanted="$root $(cat "$root/pyproject.toml" "$root/setup.py" | sha256sum)"
if [[ ! -f "$stamp" || "$(<"$stamp")" != "$wanted" ]]; then
    echo "Installing vLLM and the plugin into $venv (about 9 GB)." >&2
    if [[ ! -f "$venv/bin/activate" ]]; then
        if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "python3 must be Python 3.11 or later; put one first on PATH." >&2
            exit 1
        fi
        python3 -m venv "$venv"
    fi
    uv="$venv/bin/uv"
    if [[ ! -x "$uv" ]] && ! uv=$(command -v uv && uv --version >/dev/null 2>&1); then
        "$venv/bin/python" -m pip install --quiet uv
        uv="$venv/bin/uv"
    fi
    UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-300} "$uv" pip install --quiet --python "$venv/bin/python" --editable "$root[test]"
    echo "$wanted" >"$stamp"
fi

export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
