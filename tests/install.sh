#!/bin/sh
# Install the last commit as a stranger would, from a wheel, an sdist and a git URL: each in a new environment outside
# the checkout, with no extras and no pinned versions. TORCH names a release of torch to install first.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$checkout" clone
cp -r clone/recipes .
"${PYTHON:-python3}" -m venv tools
tools/bin/pip install --quiet build twine
tools/bin/python -m build --outdir dist clone > build.txt
tools/bin/twine check --strict dist/*
rm -rf clone
PATH="$work/venv/bin:$PATH"

refuses() {
    extra=$1
    shift
    if "$@" > refusal.txt 2>&1 || grep Traceback refusal.txt || ! grep -F "hfplugins[$extra]" refusal.txt; then
        cat refusal.txt
        echo "Without its extra, this must stop and name it: $*"
        exit 1
    fi
}

for source in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
    echo "Installing $source"
    rm -rf venv runs comparison
    "${PYTHON:-python3}" -m venv venv
    pip install --quiet "${TORCH:-torch}"
    pip install --quiet "$source"
    test -f venv/lib/*/site-packages/hfplugins/py.typed
    test -f venv/lib/*/site-packages/hfplugins/cli/startup/sitecustomize.py
    python -c "from hfplugins import *; from hfplugins.ppo import *"
    hfplugins run recipes/retain.yaml --max_steps 2 --plugins.retain.max_rows 16
    test -f runs/retain/adapter_model.safetensors
    hfplugins compare runs/retain --output_dir comparison --max_new_tokens 8 || [ $? != 2 ]  # any verdict
    test -f comparison/compare.json
done

hfplugins report runs/retain --output report.html
grep -qF "hfplugins[plots]" report.html
refuses deepspeed hfplugins run recipes/lisa.yaml --deepspeed recipes/accelerate/zero3_cpu.json
refuses metrics hfplugins run recipes/stableprompt.yaml --metric rouge
refuses harness hfplugins compare runs/retain --tasks hellaswag
echo "All three install, train with Retain and compare."
