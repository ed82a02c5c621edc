# Shared by the scripts in dev/. All that they make lies under .local/ in the checkout.
# shellcheck shell=bash
repo=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
tools=$repo/.local/tools
export PATH=$tools/conda/bin:$tools/debian/usr/bin:$tools/debian/usr/sbin:$PATH:/usr/sbin:/sbin

say() { echo "$*" >&2; }
die() { say "${0##*/}: $*"; exit 1; }

# Status 69 (EX_UNAVAILABLE) tells callers that this machine cannot run a cluster; nothing is broken.
unavailable() { say "No local cluster can run here: $*"; exit 69; }
