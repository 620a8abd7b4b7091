"""The indexers' loss enters a backward pass once, whether the stock Trainer or the caller's own sum brings it."""

import copy
import pickle

import peft
import pytest
import torch
from test_trained_models import assert_same_gradients, gradients
from test_transformers_models import PATCHED, build
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from mie_ops.integrations import UnsupportedError, undo
from mie_ops.integrations.transformers import apply


def texts(rows=4):
    return torch.randint(1, 97, (rows, 20), generator=torch.Generator().manual_seed(0))


def of_indexers(named):
    return {name: x for name, x in named.items() if "indexer" in name}


def own_gradients(model, patch, ids):
    """Those of the indexers' loss alone."""
    model(input_ids=ids)
    return gradients(model, patch.indexer_loss)


def trainer(model, path, kind=Trainer, accumulated=1, compute_loss_func=None, **options):
    """One step of plain descent, which moves each weight by its gradient."""
    arguments = TrainingArguments(
        path, max_steps=1, report_to="none", use_cpu=True, save_strategy="no", optim="sgd", learning_rate=1.0,
        max_grad_norm=0.0, per_device_train_batch_size=4 // accumulated, gradient_accumulation_steps=accumulated,
        disable_tqdm=True, **options,
    )  # fmt: skip
    data = [dict(input_ids=x, labels=x) for x in texts()]
    return kind(model, arguments, train_dataset=data, eval_dataset=data, compute_loss_func=compute_loss_func)


def descent(model, *args, **options):
    before = {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}
    trainer(model, *args, **options).train()
    return of_indexers({name: before[name] - x.detach() for name, x in model.named_parameters() if name in before})


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize("family", PATCHED)
def test_the_stock_trainer_trains_the_indexers(family, stage, tmp_path):
    model = build(family).train()
    expected = own_gradients(model, apply(model, indexer_loss=stage), texts())
    assert_same_gradients(descent(model, tmp_path), expected)


def own_loss(outputs, labels, num_items_in_batch):
    return (
        torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
        / num_items_in_batch
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(gradient_checkpointing=True),
        dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True}),
        dict(label_smoothing_factor=0.1),
        dict(compute_loss_func=own_loss),
    ],
    ids=["plain", "checkpoints", "reentrant", "smoothing", "own loss"],
)
@pytest.mark.parametrize("trained", ["all", "indexers", "lora"])
def test_accumulated_batches_weigh_as_one(trained, options, tmp_path):
    model = build("DeepseekV32", num_hidden_layers=1).train()
    if trained == "lora":
        config = peft.LoraConfig(target_modules=["wk", "q_b_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    elif trained == "indexers":
        model.requires_grad_(False).model.layers[0].self_attn.indexer.requires_grad_()
    expected = own_gradients(model, apply(model, indexer_loss="sparse"), texts())
    assert_same_gradients(descent(model, tmp_path, accumulated=2, **options), expected)


def test_a_trainer_that_adds_the_loss_itself_and_evaluates(tmp_path):
    model = build("DeepseekV32", num_hidden_layers=1).train()
    plain, patch = trainer(model, tmp_path).evaluate()["eval_loss"], apply(model, indexer_loss="sparse")
    assert trainer(model, tmp_path).evaluate()["eval_loss"] == pytest.approx(plain)

    class Summing(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + patch.indexer_loss()

    expected = own_gradients(model, patch, texts())
    assert_same_gradients(descent(model, tmp_path, Summing), expected)


@pytest.mark.parametrize("weight", [1.0, 0.25, 0.0, "absent", "only logged"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_callers_sum_sets_the_weight(weight, compiled):
    model, ids = build("DeepseekV32", num_hidden_layers=1).train(), texts()
    plain = model(ids, labels=ids).loss
    patch = apply(model, indexer_loss="sparse")
    expected = own_gradients(model, patch, ids)
    # Some wrappers call the forward itself, and so skip the model's hooks.
    forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model.forward
    loss = forward(ids, labels=ids, use_cache=False).loss
    assert_close(loss, plain)
    if weight == "only logged":
        assert patch.indexer_loss().item() > 0
    if isinstance(weight, float):
        loss, expected = loss + weight * patch.indexer_loss(), {name: weight * x for name, x in expected.items()}
    assert_same_gradients(of_indexers(gradients(model, lambda: loss)), expected)


def test_what_would_weigh_the_loss_wrongly_is_refused():
    model, ids = build("DeepseekV32", num_hidden_layers=1).train(), texts()
    patch = apply(model, indexer_loss="sparse")
    model(ids, labels=ids).loss.backward()
    with pytest.raises(UnsupportedError, match="count their loss twice"):
        patch.indexer_loss().backward()
    with torch.autocast("cpu", torch.float16):
        logits = model(ids, num_items_in_batch=76).logits
    with pytest.raises(UnsupportedError, match="gradient scale"):
        logits.float().mean().backward()


def test_copies_train_their_own_indexers_until_undone():
    model, ids = build("DeepseekV32", num_hidden_layers=1).train(), texts()
    attributes = set(vars(model))
    expected = own_gradients(model, apply(model, indexer_loss="sparse"), ids)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_gradients(of_indexers(gradients(twin, lambda twin=twin: twin(ids, labels=ids).loss)), expected)
        undo(twin)
        assert not of_indexers(gradients(twin, lambda twin=twin: twin(ids, labels=ids).loss))
        assert set(vars(twin)) == attributes


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize("family", PATCHED)
def test_the_loss_under_autocast(family, stage):
    # Every key and expert is picked, so that rounding cannot flip a choice.
    model, ids = build(family, index_topk=64, num_experts_per_tok=4, initializer_range=0.1).train(), texts()
    patch = apply(model, indexer_loss=stage)
    exact, loss = own_gradients(model, patch, ids), patch.indexer_loss()
    with torch.autocast("cpu"):
        model(ids)
    assert_close(patch.indexer_loss(), loss, rtol=0.05, atol=0)
    ours, theirs = (torch.cat([x.flatten() for x in g.values()]) for g in (gradients(model, patch.indexer_loss), exact))
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.98
