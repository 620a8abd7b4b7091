"""Records the installed libraries' fingerprints. Run it once the tests pass on a newer release, and raise `TESTED`."""

import importlib
import json

from mie_ops.integrations._patching.fingerprints import fingerprint
from mie_ops.integrations._patching.versions import RESTATED

recorded = {
    module: {name: fingerprint(getattr(importlib.import_module(module), name)) for name in names}
    for module, names in json.loads(RESTATED.read_text()).items()
}
RESTATED.write_text(json.dumps(recorded, indent=2) + "\n")
