"""The codes that a vendor's own format gets."""

import json

from safetensors.torch import save_file

from normalize_ckpt import check
from tests.support.consolidated import PARAMS, as_the_vendor_has_it
from tests.support.findings import planned, subjects
from tests.support.models import tensors_in


def test_consolidated_weights(base, tmp_path, out):
    (source := tmp_path / "in").mkdir()
    (source / "params.json").write_text(json.dumps(PARAMS["llama"]))
    save_file(as_the_vendor_has_it(base), source / "consolidated.safetensors")
    found = planned(source, out)
    assert found["vendor-names"] == tensors_in(base).keys()
    assert found["config-rebuilt"] == {"config.json"}
    assert subjects(check(source).skipped) == {"format-unjudged": set()}
