#!/usr/bin/env bash
# Installs a wheel, an sdist or a git URL into a clean environment, and uses it from outside the checkout.
# Each extra that is named after it is then tried alone, in an environment of its own.
set -euo pipefail
package=${1:?name a wheel, an sdist or a URL such as git+file://$PWD, and then any extras}
shift

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/pip"
"$scratch/pip/bin/pip" wheel --quiet --no-deps --wheel-dir "$scratch" "$package"
cd "$scratch"
unset PYTHONPATH
PATH=$scratch/env/bin:$PATH

install() {
    pip/bin/python -m venv --clear --without-pip env
    pip/bin/pip --python env/bin/python install --quiet "$(echo ./*.whl)$1"
}

# The command after the extra's name must fail, and name it.
needs() {
    if "${@:2}" 2> error || ! grep -E "boxps\[$1\]|extra '$1'" error; then
        echo "'${*:2}' did not ask for the extra $1:" && cat error && exit 1
    fi
}

learns() {
    boxps train clicks.csv --label click --test clicks.csv --json "$@" |
        python -c 'import json, sys; assert json.load(sys.stdin)["test_auc"] > 0.99'
}

serves() {
    : > addresses
    boxps serve "$1" --http 0 >> addresses &
    until grep --quiet ^http addresses; do kill -0 $! && sleep 0.1 || exit 1; done
    curl --silent --noproxy '*' "$(tail -1 addresses)/v1/models/default:predict" \
        -d '{"instances": [{"ad": "hat"}]}' > reply || true
    kill $! && wait $!
    grep '"predictions":\[0.[5-9]' reply
}

with_report() {
    # The page needs a file of the package that is not code.
    boxps report run
}

with_tensorboard() {
    learns --tensorboard board
    ls board/events.*
}

with_torch() {
    learns --model dnn --out network
    boxps inspect network | grep 'has the graph'
    needs serve boxps serve network --http 0
}

with_serve() {
    serves run
    # Name torch before serve to have one.
    if [ -d network ]; then
        serves network
        boxps export network --output network.onnx
    fi
}

{
    echo click,ad
    for _ in $(seq 5000); do printf '1,hat\n0,cap\n'; done
} > clicks.csv

install ""
boxps demo
learns --out run
needs report boxps report run
needs serve boxps serve run --http 0
needs tensorboard boxps train clicks.csv --label click --tensorboard board
needs torch boxps train clicks.csv --label click --model dnn

for extra in "$@"; do
    install "[$extra]"
    "with_$extra"
done
echo "all is well"
