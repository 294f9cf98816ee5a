# shellcheck shell=bash
cache=${XDG_CACHE_HOME:-$HOME/.cache}/paceline

# python_env NAME PACKAGE...: puts a cached virtual environment with those packages first on PATH.
python_env() {
  local env=$cache/python/$1
  if [ "$(cat "$env/packages" 2>/dev/null)" != "${*:2}" ]; then
    python3 -m venv "$env"
    "$env/bin/pip" install -q "${@:2}"
    echo "${*:2}" >"$env/packages"
  fi
  PATH=$env/bin:$PATH
}
