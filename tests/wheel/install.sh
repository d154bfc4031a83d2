#!/bin/sh
# install.sh PYTHON FILE: installs a wheel or a source archive into an empty environment, and tests it.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m venv "$work"
case $2 in
  *.whl) tools=$work/bin ;;  # so there is no compiler
  *) tools=$PATH ;;
esac
start=$(date +%s)
PATH=$tools "$work/bin/pip" install --quiet "$2"
echo "Installed in $(($(date +%s) - start)) s"
"$work/bin/foveal" run -p "What is the capital of France?" -n 20 | grep Paris

"$work/bin/pip" install --quiet pytest "foveal[webgpu]"  # of the one just installed
"$work/bin/pytest" -q -p no:cacheprovider "$(dirname "$0")"
