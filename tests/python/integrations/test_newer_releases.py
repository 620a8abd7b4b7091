"""A release newer than those tested is accepted only if the code that the patches restate has not changed."""

import functools
import importlib.util
import inspect
import sys

import pytest
from test_derived_models import FAMILIES, build_derived
from test_diffusers_models import flux, wan
from test_transformers_models import build

from mie_ops.integrations import UnsupportedError, diffusers, transformers
from mie_ops.integrations._patching.fingerprints import fingerprint

MODELS = {name: functools.partial(build, name) for name in ("DeepseekV32", "GlmMoeDsa", "DeepseekV4")}
MODELS |= {name: functools.partial(build_derived, name) for name in FAMILIES}
MODELS |= {"Wan": lambda: wan()[0], "Flux": lambda: flux()[0]}


def apply_as_newer(name, monkeypatch, version="6.0.0rc1"):
    model, integration = MODELS[name](), diffusers if name in ("Wan", "Flux") else transformers
    # Importing a model's code may replace the library's top module.
    integration.apply(model).undo()
    monkeypatch.setattr(f"{integration.__name__.rpartition('.')[2]}.__version__", version)
    return model, integration.apply


@pytest.mark.filterwarnings("error:.*newer")
@pytest.mark.parametrize("name", MODELS)
def test_unchanged_code_is_accepted(name, monkeypatch):
    """If the installed release is the newest one tested, tests/versions/record.py mends a failure here."""
    model, apply = apply_as_newer(name, monkeypatch)
    assert apply(model).replaced


@pytest.mark.parametrize("version", ["5.27.2", "5.28.0.dev0", "5.100.1"])
@pytest.mark.parametrize(
    ("name", "helper", "user"),
    [
        ("DeepseekV32", "select_indexer_tokens", "DeepseekV32Indexer"),
        ("DeepseekV4", "eager_attention_forward", "DeepseekV4Attention"),
        ("HYV4", "build_attention_mask_from_topk", "HYV4Attention"),
        ("Wan", "_get_qkv_projections", "WanAttnProcessor"),
    ],
)
def test_a_changed_helper_is_refused(name, helper, user, version, monkeypatch):
    model, apply = apply_as_newer(name, monkeypatch, version)
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(module, helper, functools.wraps(getattr(module, helper))(lambda *args: None))
    with pytest.raises(UnsupportedError, match=f"{version} is newer.*has changed {user}"):
        apply(model)


def test_a_missing_name_is_refused(monkeypatch):
    model, apply = apply_as_newer("Flux", monkeypatch)
    monkeypatch.delattr(sys.modules[type(model).__module__], "FluxAttnProcessor")
    with pytest.raises(UnsupportedError, match=r"is newer.*FluxAttnProcessor"):
        apply(model)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("(1 + scale_msa)", "(2 + scale_msa)", False),
        ("self.norm3(", "self.norm1(", False),
        ("temb: torch.Tensor", "temb: object", True),
        ("        if temb.ndim == 4:", '        "A docstring."\n        if (temb.ndim==4):  # A comment.', True),
    ],
)
def test_what_a_fingerprint_sees(old, new, is_same, tmp_path):
    block = type(wan()[0].blocks[0])
    source, path = inspect.getsource(sys.modules[block.__module__]), tmp_path / "edited.py"
    assert old in source
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location(block.__module__, path)
    spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
    assert len(fingerprint(edited.WanTransformerBlock)) == 12
    assert (fingerprint(edited.WanTransformerBlock) == fingerprint(block)) == is_same
