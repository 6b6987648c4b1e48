"""`convert(template=)` and `convert(to="peft")`. tests/pytorch opens such folders in PyTorch."""

import json
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shardkeep as sk
from tests.support.oracle import assert_bits, weights

pytestmark = pytest.mark.engine

BF16 = ml_dtypes.bfloat16
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP, NORM = "model.up.weight", "model.norm.weight"
OURS = {EMBED: weights((10, 4), seed=1), UP: weights((6, 4), seed=2), NORM: weights((4,), seed=3)}
MIXED = {name: x if name == NORM else x.astype(BF16) for name, x in OURS.items()}
TOKENIZER = {"tokenizer.json": b"{}", "tokenizer.model": b"\0\xff", "chat_template.jinja": b"hi"}


def make_model(folder, tensors=MIXED, files=TOKENIZER, **config):
    folder.mkdir()
    save_file({name: np.zeros_like(x) for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def written(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def assert_tensors(got, want):
    assert sorted(got) == sorted(want)
    for name, tensor in want.items():
        assert_bits(got[name], tensor)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_template_gives_its_dtypes_its_config_and_its_tokenizer(tmp_path, path):
    clutter = {"README.md": b"", "pytorch_model.bin": b"", "training_args.bin": b""}
    model = make_model(tmp_path / "model", files=TOKENIZER | clutter, torch_dtype="bfloat16")
    report = sk.convert(OURS, path, template=model)
    assert_tensors(written(path)[0], MIXED)
    files = contents(path)
    assert report.stored_bytes == sum(map(len, files.values()))
    del files["model.safetensors"]
    assert files == TOKENIZER | {"config.json": (model / "config.json").read_bytes()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_templates_config_may_have_a_byte_order_mark(tmp_path, path, encoding):
    model = make_model(tmp_path / "model")
    (model / "config.json").write_text('{"dtype": "bfloat16",\r\n"name": "é"}', encoding)
    sk.convert(OURS, path, template=model)
    assert written(path)[1] == {"dtype": "bfloat16", "name": "é"}


def test_a_templates_config_in_a_code_page_is_refused(tmp_path, path):
    model = make_model(tmp_path / "model")
    (model / "config.json").write_text('{"name": "é"}', "cp1252")
    with pytest.raises(sk.CorruptError, match=r"config\.json is not valid UTF-8"):
        sk.convert(OURS, path, template=model)
    assert not path.exists()


@pytest.mark.parametrize(
    ("config", "dtype", "expected"),
    [
        ({"torch_dtype": "bfloat16"}, "float16", {"torch_dtype": "float16"}),
        ({"dtype": "float32"}, None, {"dtype": "bfloat16"}),
        ({}, "float16", {"dtype": "float16", "torch_dtype": "float16"}),
        (
            {"dtype": None, "text_config": {"dtype": "bfloat16"}, "limit": [0, float("inf")]},
            "float32",
            {"dtype": "float32", "text_config": {"dtype": "float32"}, "limit": [0, float("inf")]},
        ),
        ({"transformers_weights": "other.safetensors"}, None, {}),
    ],
)
def test_the_config_says_what_was_written(tmp_path, path, config, dtype, expected):
    sk.convert(OURS, path, template=make_model(tmp_path / "model", **config), dtype=dtype)
    tensors = MIXED if dtype is None else {name: x.astype(dtype) for name, x in OURS.items()}
    assert_tensors(written(path)[0], tensors)
    assert written(path)[1] == expected


def test_one_error_lists_all_that_does_not_fit_the_template(tmp_path, path):
    tree = {EMBED: OURS[EMBED].T, NORM: np.arange(4), "model.down.weight": OURS[UP], "step": 3}
    with pytest.raises(sk.MismatchError) as raised:
        sk.convert(tree, path, template=make_model(tmp_path / "model"))
    assert sorted(line.strip() for line in str(raised.value).splitlines()[1:]) == [
        "model.down.weight: is not in the template",
        f"{EMBED}: has the shape [4, 10], and [10, 4] in the template",
        f"{NORM}: is int64, and float32 in the template",
        f"{UP}: is missing",
        "step: is no array",
    ]
    assert not path.exists()


@pytest.mark.parametrize(
    ("stored", "config", "head", "is_written", "says_tied"),
    [
        (False, {}, OURS[EMBED].copy(), False, None),
        (False, {"tie_word_embeddings": True}, OURS[EMBED] + 1, True, False),
        (False, {}, OURS[EMBED] + 1, True, False),
        (True, {"tie_word_embeddings": True}, None, False, True),
        (True, {"tie_word_embeddings": True}, OURS[EMBED].copy(), True, True),
        (True, {"tie_word_embeddings": True}, OURS[EMBED] + 1, True, False),
        # As GPT-2's `pytorch_model.bin`, which has the head although its class ties it.
        (True, {}, OURS[EMBED].copy(), True, None),
        (True, {}, OURS[EMBED] + 1, True, False),
    ],
)
def test_a_head_is_tied_only_if_it_is_the_embedding(
    tmp_path, path, stored, config, head, is_written, says_tied
):
    model = make_model(
        tmp_path / "model", MIXED | ({HEAD: MIXED[EMBED]} if stored else {}), **config
    )
    sk.convert(OURS | ({} if head is None else {HEAD: head}), path, template=model)
    tensors, config = written(path)
    assert_tensors(tensors, MIXED | ({HEAD: head.astype(BF16)} if is_written else {}))
    assert config.get("tie_word_embeddings") is says_tied


def test_a_head_that_only_rounds_to_the_embedding_is_not_tied(tmp_path, path):
    head = np.full((10, 4), 1 + 2**-10, np.float16)
    ours = OURS | {EMBED: head.astype(BF16), HEAD: head}
    sk.convert(ours, path, template=make_model(tmp_path / "model", OURS))
    tensors, config = written(path)
    assert_bits(tensors[HEAD], head.astype(np.float32))
    assert config["tie_word_embeddings"] is False


def test_a_head_that_the_model_needs_or_cannot_have_is_an_error(tmp_path, path):
    untied = make_model(tmp_path / "untied", MIXED | {HEAD: MIXED[EMBED]})
    with pytest.raises(sk.MismatchError, match=f"{HEAD}: is missing"):
        sk.convert(OURS, path, template=untied)
    t5 = make_model(tmp_path / "t5", is_encoder_decoder=True)
    with pytest.raises(sk.MismatchError, match=f"{HEAD} differs from {EMBED}"):
        sk.convert(OURS | {HEAD: -OURS[EMBED]}, path, template=t5)


def test_the_base_models_prefix_and_its_buffers_are_optional(tmp_path):
    bare = {"wte.weight": OURS[EMBED], "h.0.attn.c_attn.bias": OURS[NORM]}
    mask = {"h.0.attn.bias": np.ones((1, 1, 3, 3), np.float32)}
    prefixed = {f"transformer.{name}": x for name, x in bare.items()}
    sk.convert(prefixed, tmp_path / "a", template=make_model(tmp_path / "old", bare | mask))
    assert_tensors(written(tmp_path / "a")[0], bare)
    sk.convert(bare | mask, tmp_path / "b", template=make_model(tmp_path / "new", prefixed))
    assert_tensors(written(tmp_path / "b")[0], prefixed)


def test_a_quantization_config_stays_only_with_quantised_weights(tmp_path):
    values = np.arange(24).reshape(6, 4)
    scale = np.full((6, 1), 0.5, np.float32)
    quantised = MIXED | {UP: values.astype(np.int8), f"{UP}_scale": scale}
    scheme = {"quantization_config": {"quant_method": "compressed-tensors"}}
    model = make_model(tmp_path / "model", quantised, dtype="bfloat16", **scheme)
    sk.convert(quantised, tmp_path / "same", template=model)
    assert_tensors(written(tmp_path / "same")[0], quantised)
    assert written(tmp_path / "same")[1] == {"dtype": "bfloat16"} | scheme

    sk.convert(OURS, tmp_path / "tuned", template=model)
    assert_tensors(written(tmp_path / "tuned")[0], MIXED)
    assert written(tmp_path / "tuned")[1] == {"dtype": "bfloat16"}

    plain = make_model(tmp_path / "plain")
    for name, options in [("a", {"template": model, "dtype": BF16}), ("b", {"template": plain})]:
        sk.convert(tmp_path / "same", tmp_path / name, **options)
        tensors, config = written(tmp_path / name)
        assert_bits(tensors[UP], (values * scale).astype(BF16))
        assert tensors.keys() == OURS.keys()
        assert "quantization_config" not in config


def test_an_overwrite_replaces_the_models_files_and_keeps_the_users(tmp_path, path):
    model = make_model(tmp_path / "model", dtype="bfloat16")
    path.mkdir()
    (path / "README.md").write_text("mine")
    (path / "config.json").write_text("{}")
    with pytest.raises(sk.AlreadyExistsError, match=r"config.json exists.*overwrite=True"):
        sk.convert(OURS, path, template=model)
    assert contents(path) == {"README.md": b"mine", "config.json": b"{}"}
    sk.convert(OURS, path, template=model, overwrite=True, max_shard_size=50)
    assert_tensors(sk.load(path), MIXED)
    sk.convert(OURS, path, template=model, overwrite=True, dtype="float32")
    assert_tensors(written(path)[0], OURS)
    assert written(path)[1] == {"dtype": "float32"}
    assert contents(path).keys() == {"README.md", "config.json", "model.safetensors", *TOKENIZER}

    before = contents(path)
    with pytest.raises(sk.MismatchError, match="float16"):
        sk.convert(
            OURS | {UP: OURS[UP] + 1e6}, path, template=model, overwrite=True, dtype="float16"
        )
    other = make_model(tmp_path / "other", files={"tokenizer.model": b"other"})
    with pytest.raises(sk.AlreadyExistsError, match=r"has chat_template\.jinja, which is no part"):
        sk.convert(OURS, path, template=other, overwrite=True)
    assert contents(path) == before


def lora(module, rank, inputs=6, outputs=8):
    return {
        f"{module}.lora_A.weight": weights((rank, inputs), seed=1),
        f"{module}.lora_B.weight": weights((outputs, rank), seed=2),
    }


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def test_an_adapter_gets_pefts_names_and_a_config_that_fits_it(path):
    ranks = {"a.q": 2, "b.a.q": 4, "a_q": 4, "a.v": 4}
    tensors = {name: x for module in ranks for name, x in lora(module, ranks[module]).items()}
    tensors["score.weight"] = OURS[UP]
    sk.convert(tensors, path, peft={"lora_alpha": np.int64(16), "modules_to_save": {"score"}})
    assert contents(path).keys() == {"adapter_config.json", "adapter_model.safetensors"}
    prefixed = {f"base_model.model.{name}": x for name, x in tensors.items()}
    assert_tensors(load_file(path / "adapter_model.safetensors"), prefixed)
    config = adapter_config(path)
    [(pattern, rank)] = config.pop("rank_pattern").items()
    assert [module for module in ranks if re.match(rf"(.*\.)?({pattern})$", module)] == ["a.q"]
    assert rank == 2
    assert config == {
        "peft_type": "LORA",
        "inference_mode": True,
        "r": 4,
        "lora_alpha": 16,
        "target_modules": sorted(ranks),
        "modules_to_save": ["score"],
    }

    again = adapter_config(path) | {"lora_alpha": 8, "target_modules": ["q", "v", "a_q"]}
    with pytest.raises(sk.AlreadyExistsError):
        sk.convert(path, path, to="peft", peft=again)
    sk.convert(path, path, to="peft", peft=again, overwrite=True)
    assert adapter_config(path) == again
    assert_tensors(load_file(path / "adapter_model.safetensors"), prefixed)


def test_the_bias_of_an_adapted_module_gets_the_name_that_peft_loads(path):
    biases = {"q.bias": weights((8,), seed=1), "k.bias": weights((8,), seed=2)}
    sk.convert(lora("q", 2) | biases, path, peft={"lora_alpha": 4, "bias": "all"})
    want = lora("q", 2) | {"q.base_layer.bias": biases["q.bias"], "k.bias": biases["k.bias"]}
    prefixed = {f"base_model.model.{name}": x for name, x in want.items()}
    assert_tensors(load_file(path / "adapter_model.safetensors"), prefixed)


def test_two_spellings_of_one_tensor_are_refused(tmp_path, path):
    model = make_model(tmp_path / "model")
    with pytest.raises(sk.CheckpointError, match="two leaves of this name"):
        sk.convert(OURS | {"up.weight": -OURS[UP]}, path, template=model)
    twice = lora("q", 2) | lora("base_model.model.q", 2)
    with pytest.raises(sk.CheckpointError, match="two leaves of this name"):
        sk.convert(twice, path, peft={"lora_alpha": 4})


@pytest.mark.parametrize(
    ("tensors", "peft", "words"),
    [
        (lora("q", 2), {"lora_alpha": None}, "must have the number lora_alpha"),
        (lora("q", 2), {"lora_alpha": float("nan")}, "values that JSON can hold"),
        (lora("q", 2), {"r": 4}, "r = 4, and the tensors' rank is 2"),
        (lora("a.vq", 2), {"target_modules": ["q"]}, "a.vq: is not in target_modules"),
        (lora("a.q", 2), {"target_modules": "q"}, "a.q: is not in target_modules"),
        (lora("a.q", 2), {"exclude_modules": ["q"]}, "a.q: is in exclude_modules"),
        (lora("a.q", 2), {"exclude_modules": "*q"}, "exclude_modules is no regular expression"),
        (lora("a.q", 2), {"modules_to_save": ["a"]}, "a.q: is in modules_to_save"),
        (lora("q", 2) | {"k.base_layer.weight": OURS[UP]}, {}, "k.base_layer.weight: is no"),
        (lora("q", 2) | {"k.lora_B.bias": OURS[NORM]}, {"lora_bias": True}, "k.lora_B.bias: is no"),
        (lora("q", 2) | {"q.bias": OURS[NORM]}, {}, "q.bias: is no"),
        (lora("q", 2) | {UP: OURS[UP]}, {}, f"{UP}: is no <module>.lora_A.weight"),
        (lora("q", 2) | {"q.lora_magnitude_vector": OURS[NORM]}, {}, "lora_magnitude_vector"),
        ({"q.lora_A.weight": OURS[UP]}, {}, "q: has no lora_B"),
        (lora("layers/0/q", 2), {}, "no slashes"),
        ({name: x.T for name, x in lora("q", 2).items()}, {}, r"lora_A is \[6, 2\]"),
        ({name: x.T for name, x in lora("q", 2, 8, 8).items()}, {}, r"lora_A is \[8, 2\]"),
        ({"score.weight": OURS[UP]}, {"modules_to_save": ["score"]}, "no tensor is named"),
    ],
)
def test_what_peft_would_load_wrongly_is_refused(path, tensors, peft, words):
    with pytest.raises(sk.MismatchError, match=words):
        sk.convert(tensors, path, to="peft", peft={"lora_alpha": 4} | peft)
    assert not path.exists()


def test_options_that_do_not_go_together_are_refused(tmp_path, path):
    model = make_model(tmp_path / "model")
    sk.convert(OURS, tmp_path / "bare", to="safetensors")
    for target, options, words in [
        (path, {"to": "peft"}, "lora_alpha"),
        (path, {"to": "safetensors", "peft": {"lora_alpha": 1}}, "only to peft"),
        (path, {"to": "orbax", "template": model}, "only to a folder of safetensors"),
        (path / "one.safetensors", {"template": model}, "only to a folder of safetensors"),
        (path, {"template": tmp_path / "bare"}, "config.json"),
        (path, {"template": OURS}, "template must be"),
    ]:
        with pytest.raises(sk.MismatchError, match=words):
            sk.convert(OURS, target, **options)
    assert not path.exists()


def test_a_model_and_an_adapter_never_share_a_folder(tmp_path, path):
    model = make_model(tmp_path / "model")
    with pytest.raises(sk.AlreadyExistsError, match="would hide the adapter"):
        sk.convert(lora("q", 2), model, peft={"lora_alpha": 4}, overwrite=True)
    sk.convert(lora("q", 2), path, peft={"lora_alpha": 4})
    with pytest.raises(sk.AlreadyExistsError, match=r"has adapter_config\.json"):
        sk.convert(OURS, path, template=model, overwrite=True)


@pytest.mark.processes
def test_the_command_writes_an_adapter(tmp_path, path):
    sk.save(path, lora("q", 2))
    words = ["convert", path, tmp_path / "out", "--peft", '{"lora_alpha": 0.5}']
    subprocess.run([sys.executable, "-m", "shardkeep", *words], check=True)
    config = adapter_config(tmp_path / "out")
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (2, 0.5, ["q"])


def test_a_bucket_is_a_template_and_a_target(s3, tmp_path, path):
    s3.upload(make_model(tmp_path / "model", dtype="bfloat16"), "model")
    options = {"template": s3 / "model", "storage_options": s3.options}
    sk.convert(OURS, s3 / "out", max_shard_size=50, **options)
    assert_tensors(s3.load("out"), MIXED)
    sk.convert(OURS, s3 / "out", dtype="float32", overwrite=True, **options)
    s3.download("out", path)
    assert_tensors(written(path)[0], OURS)
    assert written(path)[1] == {"dtype": "float32"}
    assert contents(path).keys() == {"config.json", "model.safetensors", *TOKENIZER}
