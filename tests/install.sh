#!/bin/sh
# Install the last commit as a stranger would, from a wheel and from a git URL: outside the checkout, with no extras
# and no pinned versions. Then run the demo and a recipe. TORCH names a release of torch to install first.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$checkout" clone
cp -r clone/recipes .
"${PYTHON:-python3}" -m venv venv
PATH="$work/venv/bin:$PATH"
pip install --quiet "${TORCH:-torch}"
pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone

refuses() {
    extra=$1
    shift
    if "$@" > refusal.txt 2>&1 || grep Traceback refusal.txt || ! grep -F "hfplugins[$extra]" refusal.txt; then
        cat refusal.txt
        echo "Without its extra, this must stop and name it: $*"
        exit 1
    fi
}

for source in wheels/*.whl "git+file://$checkout"; do
    echo "Installing $source"
    pip install --quiet "$source"
    test -f venv/lib/*/site-packages/hfplugins/py.typed
    python -c "from hfplugins import *; from hfplugins.ppo import *"
    hfplugins check recipes/lisa.yaml
    hfplugins run recipes/lisa.yaml --max_steps 4
    test -f runs/lisa/adapter_model.safetensors
    hfplugins report runs/lisa --output report.html
    grep -qF "hfplugins[plots]" report.html
    refuses deepspeed hfplugins run recipes/lisa.yaml --output_dir runs/zero --deepspeed recipes/accelerate/zero3_cpu.json
    refuses metrics hfplugins run recipes/stableprompt.yaml --metric rouge
    refuses harness hfplugins compare runs/lisa --tasks hellaswag
    hfplugins demo
    pip uninstall --quiet --yes hfplugins
    rm -rf runs hfplugins-demo
done
