#!/usr/bin/env bash
# Runs the integrations' tests on the older releases that they accept, and on a newer one that they accept by its
# fingerprints. `make test` covers the newest tested.
set -euo pipefail
cd "$(dirname "$0")/../.."

# transformers changed these models' caches and masks in 5.26, so both sides of that are tested.
for release in transformers==5.24.0 transformers==5.26.0 diffusers==0.37.0 diffusers==0.44.0; do
  library=${release%==*} folder=$PWD/build/versions/${release/==/-}
  echo "== $release"
  [ -d "$folder" ] || python -m pip install --quiet --no-deps --no-compile --target "$folder" "$release"
  PYTHONPATH=$folder python -c "import $library; assert $library.__version__ == '${release#*==}'"
  tests=("tests/python/integrations/test_${library}_models.py")
  [ "$library" != transformers ] || tests+=(tests/python/integrations/test_loading.py)
  [ "$library" != diffusers ] || tests+=(tests/python/integrations/test_diffusers_calls.py)
  PYTHONPATH=$folder python -m pytest "${tests[@]}"
done
