"""Real models, against sentence-transformers in float32."""

import logging
import multiprocessing
import os
import shutil
from pydoc_data.topics import topics

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from conftest import HOTELS, Route, run_python
from oracle import Oracle
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer
from transformers import AutoTokenizer, MPNetConfig, MPNetModel

import vecsel
from vecsel import Document
from vecsel.cache import cache_folder
from vecsel.text import tracing
from vecsel.text.compiled import CompiledModel
from vecsel.text.export import load_model
from vecsel.text.quantized import QuantizedModel, fastest_bits

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
POLICIES = pq.read_table(HOTELS)["text"].to_pylist()
TEXTS = [
    *filter(None, POLICIES[1].split("\n")),
    "x",
    "Köpeğimi getirebilir miyim?",
    "早餐几点开始？",
]


def assert_matches(index, model, *, query_prompt="", passage_prompt="", normalize=True):
    def encode(texts, prompt):
        return model.encode(texts, prompt=prompt, normalize_embeddings=normalize)

    index.add(Document("a", passages=TEXTS))
    ours, theirs = index.get("a").vectors, encode(TEXTS, passage_prompt)
    lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    assert ((ours * theirs).sum(axis=1) / lengths[0] / lengths[1]).min() >= 0.999
    np.testing.assert_allclose(*lengths, rtol=0.01)
    query = encode("Is there a sauna?", query_prompt)
    scores = [
        hit.score
        for hit in sorted(
            index.search("Is there a sauna?", 99, mode="dense"), key=lambda hit: hit.passage
        )
    ]
    np.testing.assert_allclose(
        scores, ours @ query, atol=0.004 * np.linalg.norm(query) * lengths[0].max()
    )


@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        (MINILM, {}),
        (MPNET, {}),
        ("intfloat/e5-small-v2", {"query_prompt": "query: ", "passage_prompt": "passage: "}),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", {}),
    ],
)
def test_hub_models_run_compiled_and_match(name, prompts):
    index = vecsel.Index(model=name)
    assert_matches(index, SentenceTransformer(name, device="cpu"), **prompts)
    kind = QuantizedModel if fastest_bits() else CompiledModel
    assert isinstance(load_model(name, "cpu"), kind)
    assert index.info().items() >= prompts.items()


def test_mpnet_keeps_its_vectors_for_single_words_and_runs():
    texts = ["Why", "There", "_" * 18, "!" * 80, "__________!!!!!"]
    ours = vecsel.Index(model=MPNET).encode(texts)
    assert (ours * SentenceTransformer(MPNET, device="cpu").encode(texts)).sum(1).min() >= 0.9999


def test_mpnet_is_not_run_in_half_precision(monkeypatch):
    """Which texts bfloat16 would move far is chaotic, so this asks for more than it ever gives."""
    monkeypatch.setattr("vecsel.text.quantized._evens_out", lambda ids: False)  # no eight bits
    ours = vecsel.Index(model=MPNET).encode(TEXTS)
    theirs = SentenceTransformer(MPNET, device="cpu").encode(TEXTS)
    assert np.linalg.norm(ours - theirs, axis=1).max() < 0.003


def assemble(folder, *, seed=0, pooling="cls", include_prompt=True, extra=(), **settings):
    """Save a small model of multi-qa-mpnet-base-dot-v1's shape: MPNet, first token, no norm."""
    torch.manual_seed(seed)
    config = MPNetConfig(
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=96,
        initializer_range=0.1,
    )
    parts = folder.with_name("parts")
    MPNetModel(config).save_pretrained(parts)
    AutoTokenizer.from_pretrained(MPNET).save_pretrained(parts)
    layers = [
        modules.Transformer(str(parts), max_seq_length=128),
        modules.Pooling(48, pooling, include_prompt),
        *extra,
    ]
    model = SentenceTransformer(
        modules=layers, device="cpu", **{"similarity_fn_name": "dot", **settings}
    )
    model.save(str(folder), create_model_card=False)
    return model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VECSEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "model"


@pytest.fixture
def _quick_exports(monkeypatch):
    monkeypatch.setattr("vecsel.text.export.fastest_bits", lambda: (16,))


def test_a_dot_product_model_is_not_normalised(folder):
    model, index = assemble(folder), vecsel.Index(model=folder)
    assert_matches(index, model, normalize=False)
    assert np.linalg.norm(index.get("a").vectors[0]) > 2
    assert isinstance(load_model(str(folder), "cpu"), CompiledModel)


@pytest.mark.parametrize("include_prompt", [True, False], ids=["exported", "left to torch"])
def test_a_models_own_pooling_layers_and_prompts_apply(folder, include_prompt):
    prompts = {"query": "question: ", "passage": "some evidence: "}
    model = assemble(
        folder,
        pooling="mean",
        include_prompt=include_prompt,
        extra=[modules.Dense(48, 20)],
        prompts=prompts,
        similarity_fn_name="cosine",
    )
    assert_matches(
        vecsel.Index(model=folder),
        model,
        query_prompt="question: ",
        passage_prompt="some evidence: ",
    )
    assert isinstance(load_model(str(folder), "cpu"), CompiledModel) == include_prompt


def test_a_model_with_no_transformer_works(folder):
    tokenizer = Tokenizer.from_str(AutoTokenizer.from_pretrained(MPNET).backend_tokenizer.to_str())
    model = SentenceTransformer(
        modules=[modules.StaticEmbedding(tokenizer, embedding_dim=16)], device="cpu"
    )
    model.save(str(folder), create_model_card=False)
    assert_matches(vecsel.Index(model=folder), model)


def test_a_damaged_export_is_made_again(folder, tmp_path):
    model = assemble(folder)
    vecsel.Index(model=folder).add("text")
    (weights,) = tmp_path.glob("cache/models/*/model.bin")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert_matches(vecsel.Index(model=folder), model, normalize=False)


def test_a_failed_export_runs_in_torch_and_leaves_the_programs_logging_alone(folder, monkeypatch):
    monkeypatch.setattr(tracing.Unpadded, "program", lambda *arguments: torch.nn.Identity())
    model, root = assemble(folder), logging.getLogger()
    before = root.level, root.filters.copy()
    assert not isinstance(load_model(str(folder), "cpu"), CompiledModel)
    assert (root.level, root.filters) == before
    assert_matches(vecsel.Index(model=folder), model, normalize=False)


@pytest.mark.usefixtures("_quick_exports")
def test_an_index_follows_its_model_and_refuses_any_other(folder, path, tmp_path):
    assemble(folder)
    with vecsel.Index(path, model=folder) as index:
        index.add(TEXTS)
        hits = index.search("sauna")
    moved = shutil.copytree(folder, tmp_path / "moved")
    assemble(folder, seed=1)
    with vecsel.Index(path) as index, pytest.raises(vecsel.ModelError, match="no longer gives"):
        index.search("sauna")
    with pytest.raises(vecsel.ModelError, match="belongs to"):
        vecsel.Index(path, model=MINILM)
    vecsel.Index(path, model=moved).close()
    with vecsel.Index(path) as index:
        assert index.search("sauna") == hits
        index.export(tmp_path / "out.parquet")
    with pytest.raises(vecsel.ModelError, match="export was encoded by"):
        vecsel.Index(model=MINILM).ingest(tmp_path / "out.parquet")


@pytest.mark.usefixtures("_quick_exports")
def test_a_model_that_never_loaded_can_be_corrected(path, tmp_path):
    (tmp_path / "empty").mkdir()
    with (
        vecsel.Index(path, model=tmp_path / "empty") as index,
        pytest.raises(vecsel.ModelError, match="cannot load"),
    ):
        index.add("text")
    with vecsel.Index(path, model="all-MiniLM-L6-v2") as index:
        index.add("text")
    with vecsel.Index(path, model=MINILM) as index:
        assert len(index.search("text")) == 1
    with pytest.raises(vecsel.InputError, match="language='de'"):
        vecsel.Index(path, language="de")


def test_an_index_of_vectors_encodes_only_once_given_a_model(path):
    with vecsel.Index(path) as index:
        index.add(np.ones((1, 384)))
        with pytest.raises(vecsel.ModelError, match="has no model"):
            index.search("text")
    with pytest.raises(vecsel.ModelError, match="gives 768 values"):
        vecsel.Index(path, model=MPNET)
    with vecsel.Index(path, model=MINILM) as index:
        assert len(index.search("text")) == 1


def test_a_vector_does_not_depend_on_its_batch():
    index = vecsel.Index()
    index.add(Document("all", passages=TEXTS * 60))  # enough to be encoded in bulk
    alone = np.concatenate([index.get(index.add(text, split="none")[0]).vectors for text in TEXTS])
    assert (index.get("all").vectors[: len(TEXTS)] * alone).sum(axis=1).min() > 0.9999


FILLER = "the invoice lists taxes and fees and the balance due " * 60


@pytest.mark.parametrize(
    "text", [FILLER, "字" * 2000, "-=" * 20_000], ids=["words", "unspaced", "huge"]
)
def test_a_sentence_too_long_for_the_model_is_split_to_fit(text):
    index = vecsel.Index()
    passages = index.get(index.add(text)[0]).passages
    assert "".join(passages).replace(" ", "") == text.replace(" ", "")
    assert max(map(len, AutoTokenizer.from_pretrained(MINILM)(passages)["input_ids"])) <= 256


def test_the_end_of_a_long_fixed_passage_or_query_counts():
    tail = "penguins swim under the antarctic ice " * 30
    index = vecsel.Index()
    index.add([Document("without", FILLER), Document("with", FILLER + tail)], split="none")
    first, second = index.search("penguins")
    assert (first.document_id, first.text) == ("with", FILLER + tail)
    assert first.score > second.score + 0.1
    assert index.search(FILLER + tail, mode="dense")[0].score == pytest.approx(1, abs=1e-3)


def test_the_graph_keeps_the_recall_for_real_questions(monkeypatch):
    route, index = Route("graph", monkeypatch), vecsel.Index()
    index.add(Document(name, text) for name, text in topics.items())
    oracle = Oracle(map(index.get, topics))
    forms = ("What is {} for?", "How do I use {} in my program?", "Why does {} raise an error?")
    questions = [form.format(name) for name in topics for form in forms]
    scratch = vecsel.Index()
    scratch.add(Document("q", passages=questions))
    for weighting in ("none", "global", "local"):
        assert oracle.search_recall(index, scratch.get("q").vectors, weighting=weighting) >= 0.99
    assert route.calls["graph"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_encoding_in_a_forked_child_raises_at_once():
    index = vecsel.Index()
    index.add("text")

    def work():
        with pytest.raises(vecsel.ModelError, match="spawn"):
            index.search("text")

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_text_search_imports_no_torch_and_nothing_calls_home(path, tmp_path):
    load_model(MINILM, "cpu")
    script = """
        import sys
        import vecsel
        index = vecsel.Index(sys.argv[1])
        index.ingest(sys.argv[2], id="id")
        print(index.search("Can I smoke?", document="aurelia")[0].text[:7], "torch" in sys.modules)
        from vecsel.text.compiled import import_openvino
        import_openvino()
        import openvino_telemetry
        print(openvino_telemetry.Telemetry().consent)
        """
    # OpenVINO keeps quiet by itself where CI is set, which would hide a fault here.
    hidden = (
        "CI",
        "TF_BUILD",
        "JENKINS_URL",
        "OPENVINO_TELEMETRY_OPTOUT",
        "HF_HUB_DISABLE_TELEMETRY",
    )
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    assert (
        run_python(script, path, HOTELS, offline=True, env=environment) == "Smoking False\nFalse\n"
    )
    cold = {**environment, "VECSEL_CACHE": str(tmp_path / "cold")}
    others = shutil.ignore_patterns("hits.*", "*.tmp*")  # one kernel is enough to compile afresh
    shutil.copytree(cache_folder() / "kernels", tmp_path / "cold" / "kernels", ignore=others)
    assert run_python(script, path, HOTELS, offline=True, env=cold) == "Smoking True\nFalse\n"
    assert list(tmp_path.glob("cold/kernels/**/hits.*.nbi"))
    assert list(tmp_path.glob("cold/models/*/model.bin"))


def test_a_model_that_never_fitted_the_vectors_can_be_replaced(path):
    with vecsel.Index(path, model=MPNET) as index:
        index.add(np.eye(384)[:2])
    with vecsel.Index(path, model=MINILM) as index:
        assert len(index.search("text")) == 2
