#!/usr/bin/env bash
# Installs the wheel and then the clone's git URL into a new environment, and uses each from outside the clone.
# The argument is the Python to do that with.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
# Before leaving the clone, where .python-version may be what picks this interpreter.
"$1" -m venv "$folder/env"
cd "$folder"
PATH="$folder/env/bin:$PATH"
pip wheel --quiet --no-deps --wheel-dir wheels "$clone"
cp -r "$clone/configs" .
cat > test_it.py <<'END'
import cluster

def test_it(tf_cluster):
    assert "/site-packages/" in cluster.__file__
    assert (tf_cluster.connect().tensor([1, 2], "worker:0")[::-1] * 2).to("worker:1").numpy().tolist() == [4, 2]
END

for source in wheels/*.whl "git+file://$clone"; do
  pip install --quiet "$source" pytest
  tfcluster run --report report.html configs/tour.yaml | tail -n 1
  tfcluster launch -j worker=2 --only worker:0 configs/programs/keras_fit.py | tail -n 1
  pytest -q -p no:cacheprovider test_it.py
  pip uninstall --quiet --yes tfcluster
done
