#!/usr/bin/env bash
# Installs a wheel, an sdist or a git URL into a clean environment, and uses it from outside the checkout.
set -euo pipefail
package=${1:?name a wheel, an sdist or a URL such as git+file://$PWD}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/env"
PATH=$scratch/env/bin:$PATH
pip install --quiet "$package"
cd "$scratch"
python -c 'import importlib.util; assert not importlib.util.find_spec("torch")'

boxps demo
{
    echo click,ad
    for _ in $(seq 5000); do printf '1,hat\n0,cap\n'; done
} > clicks.csv
boxps train clicks.csv --label click --test clicks.csv --out run --json |
    python -c 'import json, sys; assert json.load(sys.stdin)["test_auc"] > 0.99'

# The page needs a file of the package that is not code.
pip install --quiet "boxps[report]"
boxps report run
