# Shared by the scripts in dev/. All that they make lies under .local/ in the checkout.
# shellcheck shell=bash
repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
tools=$repo/.local/tools
# shellcheck disable=SC2034
store=$repo/.local/images
export PATH=$tools/conda/bin:$tools/dns/bin:$tools/debian/usr/bin:$tools/debian/usr/sbin:$PATH:/usr/sbin:/sbin

say() { echo "$*" >&2; }
die() { say "${0##*/}: $*"; exit 1; }

# Status 69 (EX_UNAVAILABLE) tells callers that this machine cannot run a cluster; nothing is broken.
unavailable() { say "No local cluster can run here: $*"; exit 69; }

# Waits until no other script holds FOLDER, and holds it until this shell and its children end.
lock() { # FOLDER
  mkdir -p "$1"
  exec 9>"$1/lock"
  flock 9
}

from_conda() { # FOLDER PACKAGE…
  local conda prefix=$tools/$1 packages=("${@:2}")
  [ "$(cat "$prefix.done" 2>/dev/null)" != "${packages[*]}" ] || return 0
  conda=$(command -v micromamba mamba conda | head -n 1) || true
  [ -n "$conda" ] || unavailable "its programs come from conda-forge. Install micromamba, mamba or conda."
  say "Installing from conda-forge into $prefix: ${packages[*]}"
  rm -rf "$prefix"
  with_progress "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "${packages[@]}" >&2 || {
    [ "$(uname -m)" = x86_64 ] || unavailable "conda-forge lacks its programs for $(uname -m)."
    die "could not install ${packages[*]}"
  }
  echo "${packages[*]}" >"$prefix.done"
}

# Runs COMMAND, and says every 15 seconds that it still runs. With $progress_log, it also names buildah's step.
with_progress() { # COMMAND…
  local ticker status=0
  (
    started=$SECONDS
    while sleep 15 &>/dev/null 9>&- && kill -0 $$ 2>/dev/null; do
      now=$(grep -s STEP "${progress_log:-/dev/null}" | tail -n 1 | cut -c 1-90) || true
      say "  … $((SECONDS - started)) s${now:+, at $now}"
    done
  ) &
  ticker=$!
  "$@" || status=$?
  kill $ticker 2>/dev/null || true
  return $status
}

# Options of `buildah bud`, one on each line, that give pip the caller's settings and the files that those name.
pip_build_options() {
  local variable
  for variable in PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL; do
    [ -n "${!variable:-}" ] || continue
    if [ -e "${!variable}" ]; then
      printf '%s\n' --volume "$(realpath "${!variable}"):/run/$variable:ro" --build-arg "$variable=/run/$variable"
    else
      printf '%s\n' --build-arg "$variable=${!variable}"
    fi
  done
}
