"""`data.mask_documents`: a packed row has the losses of its documents alone."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from data_cases import BOS, EOS, TEMPLATE, make_tokenizer, prepare, words, write_jsonl
from training_cases import column, smoke
from transformers import AutoConfig

from sparsetrain import FallbackWarning, UserError
from sparsetrain.data.special_tokens import DocumentStarts
from sparsetrain.models import document_attention
from sparsetrain.models.build import build_model
from sparsetrain.models.document_attention import DocumentMasks, check_document_attention
from sparsetrain.models.families import TRAINABLE_FAMILIES
from sparsetrain.training.module import LanguageModel

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}


def new_model(family, device):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES)
    for key in config.to_dict():
        if "dropout" in key or key.endswith("pdrop"):
            setattr(config, key, 0.0)
    return build_model(config, False, device)


def packed_batch(tmp_path, adds, device):
    file = write_jsonl(tmp_path / "a.jsonl", [words(3 + 7 * seed % 90, seed) for seed in range(60)])
    corpus = prepare(tmp_path, file, make_tokenizer(adds), seq_len=200, mask_documents=True)
    return {key: value.to(device) for key, value in corpus.train.batch(range(3)).items()}


def token_losses(model, inputs, labels, **masks):
    logits = model(input_ids=inputs, use_cache=False, **masks).logits
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")


def losses_alone(model, batch, start_id):
    """Return each token's loss when every document is a sequence of its own."""
    losses = []
    for inputs, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        cuts = ((inputs[1:] == start_id).nonzero()[:, 0] + 1).tolist()
        for document in zip(inputs.tensor_split(cuts), labels.tensor_split(cuts), strict=True):
            losses.append(token_losses(model, *(part[None] for part in document)))
    assert len(losses) > 2 * len(batch["labels"])
    return torch.cat(losses)


def assert_packed_equals_alone(tmp_path, family, adds, device, tolerance):
    batch = packed_batch(tmp_path, adds, device)
    stock, masked = new_model(family, device), new_model(family, device)
    masks = DocumentMasks(masked, device).inputs(batch["position_ids"])
    packed = token_losses(masked, batch["input_ids"], batch["labels"], **masks)
    alone = losses_alone(stock, batch, BOS if "<bos>" in adds else EOS)
    torch.testing.assert_close(packed, alone, rtol=0, atol=tolerance)
    assert not torch.allclose(
        token_losses(stock, batch["input_ids"], batch["labels"]), alone, atol=0.1
    )
    gradients = [
        torch.autograd.grad(losses.mean(), list(model.parameters()))
        for losses, model in ((packed, masked), (alone, stock))
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "adds"), [("llama", "$A"), ("qwen3", "$A"), ("mistral", "<bos> $A")]
)
def test_a_packed_row_has_the_losses_and_gradients_of_its_documents(tmp_path, family, adds):
    assert_packed_equals_alone(tmp_path, family, adds, torch.device("cpu"), 1e-4)


@pytest.mark.parametrize("family", TRAINABLE_FAMILIES)
@torch.no_grad()
def test_every_family_is_masked_or_refused(family):
    device = torch.device("cpu")
    model = new_model(family, device)
    if family == "gemma2":
        with pytest.raises(UserError, match="cap"):
            check_document_attention(model.config, 16)
        return
    ids = torch.arange(5, 21)[None]
    alone = torch.cat([token_losses(model, part, part) for part in ids.split([7, 9], 1)])
    positions = torch.tensor([[*range(7), *range(9)]])
    masks = DocumentMasks(model, device).inputs(positions)
    torch.testing.assert_close(token_losses(model, ids, ids, **masks), alone, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_gets_the_same_mask(tmp_path, monkeypatch):
    """Uncompiled and without gradients, FlexAttention also runs on a CPU."""
    device = torch.device("cpu")
    batch = packed_batch(tmp_path, "$A", device)
    model = new_model("llama", device)
    masks = DocumentMasks(model, device)
    arguments = (model, batch["input_ids"], batch["labels"])
    expected = token_losses(*arguments, **masks.inputs(batch["position_ids"]))
    masks._uses_flex = True
    monkeypatch.setattr(document_attention, "_compiled", lambda function: function)
    monkeypatch.setattr(document_attention, "sdpa_attention_forward", None)
    torch.testing.assert_close(
        token_losses(*arguments, **masks.inputs(batch["position_ids"])), expected
    )


def test_positions_restart_at_bos_or_else_at_eos():
    sequence = np.array([[7, EOS, BOS, 7, EOS, 7, 7, 7]])
    assert DocumentStarts(BOS, EOS).positions(sequence).tolist() == [[0, 1, 0, 1, 0, 1, 2]]
    assert DocumentStarts(BOS, None).positions(sequence).tolist() == [[0, 1, 0, 1, 2, 3, 4]]
    assert DocumentStarts(None, EOS).positions(sequence).tolist() == [[0, 0, 1, 2, 0, 1, 2]]


def test_the_end_of_a_turn_is_no_end_of_a_document():
    template = TEMPLATE.replace("</turn>", "<eos>")
    assert DocumentStarts.of(make_tokenizer(chat_template=TEMPLATE), True) == (BOS, EOS)
    assert DocumentStarts.of(make_tokenizer(chat_template=template), True) == (BOS, None)
    without_bos = make_tokenizer("$A", chat_template=template)
    assert DocumentStarts.of(without_bos, False) == (None, EOS)
    with pytest.raises(UserError, match=r"mask_documents.*<eos>"):
        DocumentStarts.of(without_bos, True)


def test_ids_without_marks_get_a_warning_and_a_short_window_a_refusal(tmp_path, caplog):
    np.save(tmp_path / "a.npy", np.arange(7, 200))
    prepare(tmp_path, tmp_path / "a.npy", make_tokenizer(), mask_documents=True)
    assert "a.npy" in caplog.text
    config = SIZES | {"model_type": "mistral", "sliding_window": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="window of 8"):
        smoke(tmp_path / "run", "data.mask_documents=true", f"model.config={tmp_path}")


def run_keys(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [words(3 + seed % 40, seed) for seed in range(600)])
    return f"data.path={file}", "data.vocab_size=300", "data.mask_documents=true"


def test_a_run_is_masked_however_its_batches_are_split(tmp_path):
    keys = (*run_keys(tmp_path), "train.steps=2")
    split_keys = ("train.micro_batch_size=2", "train.activation_checkpointing=true")
    whole = smoke(tmp_path / "whole", *keys)
    split = smoke(tmp_path / "split", *keys, *split_keys)
    unmasked = smoke(tmp_path / "unmasked", *keys, "data.mask_documents=false")
    for metric in ("train/loss", "val/loss"):
        assert column(split, metric) == pytest.approx(column(whole, metric), rel=1e-5)
        assert column(unmasked, metric) != pytest.approx(column(whole, metric), rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_flex_attention_gives_the_losses_and_gradients_of_the_documents(
    tmp_path, monkeypatch, family
):
    monkeypatch.setattr(document_attention, "sdpa_attention_forward", None)
    assert_packed_equals_alone(tmp_path, family, "$A", torch.device("cuda"), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys",
    [["train.compile=true"], ["train.compile=false", "train.activation_checkpointing=true"]],
    ids=" ".join,
)
def test_a_gpu_run_trains_on_flex_attention_with_no_host_sync(tmp_path, monkeypatch, keys):
    keys = [*run_keys(tmp_path), *keys, "train.accelerator=gpu", "model.hidden_size=128"]
    keys += ["model.heads=4", "model.ffn=relu", "train.precision=bf16"]
    with monkeypatch.context() as patch:
        patch.setattr(document_attention, "_MIN_FLEX_HEAD_SIZE", 999)
        with pytest.warns(FallbackWarning, match="dense mask"):
            dense = smoke(tmp_path / "dense", *keys)

    step = LanguageModel.training_step
    build = DocumentMasks.inputs
    kinds = set()

    def step_without_sync(module, *arguments):
        torch.cuda.set_sync_debug_mode("error" if module.global_step > 1 else "default")
        try:
            return step(module, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def record_kind(masks, position_ids):
        inputs = build(masks, position_ids)
        kinds.add((torch.is_grad_enabled(), type(inputs["attention_mask"]).__name__))
        return inputs

    monkeypatch.setattr(LanguageModel, "training_step", step_without_sync)
    monkeypatch.setattr(DocumentMasks, "inputs", record_kind)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    flex = smoke(tmp_path / "flex", *keys)
    assert kinds == {(True, "BlockMask"), (False, "Tensor")}
    assert not torch._dynamo.utils.counters["graph_break"]
    for metric in ("train/loss", "val/loss"):
        assert column(flex, metric) == pytest.approx(column(dense, metric), rel=3e-3)
