#!/bin/sh
# Usage: install.sh FOLDER PYTHON REQUIREMENT...
# Install a framework in an environment of its own, then hfplugins with pip, which must change none of its packages.
set -eu
folder=$1 python=$2
shift 2
export UV_SYSTEM_CERTS=1
uv venv --quiet --clear --seed --python "$python" "$folder"
uv pip install --quiet --python "$folder/bin/python" "$@"
packages() { uv pip freeze --quiet --python "$folder/bin/python" | sort; }
packages > "$folder/before.txt"
"$folder/bin/python" -m pip install --quiet --editable .
packages > "$folder/after.txt"
if comm -23 "$folder/before.txt" "$folder/after.txt" | grep .; then
    echo "Installing hfplugins changed these packages of $1."
    exit 1
fi
echo "Beside $1, pip added:" $(comm -13 "$folder/before.txt" "$folder/after.txt")
