"""Saved models."""

import datetime as dt
import json
import pickle
import re
import tracemalloc
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from itertools import product
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from faults import sabotage
from numpy.testing import assert_allclose, assert_array_equal
from saved_models.make import LATER_METHODS, METHODS, answers, fit_all, make_table
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from support import line

import quorumfit as qf
from quorumfit.kinds import kind_of
from quorumfit.storage import ModelFileError

VERSION_1 = Path(__file__).parent / "saved_models" / "v1"
#: The latest version of the format that has files here.
LATEST = len(list(VERSION_1.parent.glob("v*")))
TABLE = make_table()


@pytest.fixture(scope="module")
def models():
    return fit_all(TABLE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.qf"


def reloaded(model, path):
    qf.save(model, path)
    return qf.load(path)


def forge(path, header, payload, version=1):
    """Write a file whose checksum is right, as a faulty program might."""
    body = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b"\n" + payload
    path.write_bytes(
        f"quorumfit model {version}\nsha256 {sha256(body).hexdigest()}\n".encode() + body
    )


def saved(kind, version):
    return VERSION_1.with_name(f"v{version}") / f"{kind}.qf"


def parts(kind, version):
    _, _, text, payload = saved(kind, version).read_bytes().split(b"\n", 3)
    return json.loads(text), payload


@pytest.mark.parametrize("kind", METHODS)
def test_a_loaded_model_is_the_same_to_the_last_bit(models, kind, path):
    model, loaded = models[kind], reloaded(models[kind], path)
    assert answers(kind, loaded, TABLE) == answers(kind, model, TABLE)
    assert loaded.get_params() == model.get_params()
    assert repr(loaded.summary()) == repr(model.summary())
    pd.testing.assert_frame_equal(loaded.shards_, model.shards_)
    assert set(vars(model)) - set(vars(loaded)) == {"outlier_mask_"}


@pytest.mark.parametrize(
    ("version", "kind"),
    [*product(range(1, LATEST + 1), METHODS), *product(range(4, LATEST + 1), LATER_METHODS)],
)
def test_files_of_every_version_still_give_their_answers(version, kind, path):
    folder = VERSION_1.with_name(f"v{version}")
    expected = json.loads((folder / "expected.json").read_text())
    model = reloaded(qf.load(folder / f"{kind}.qf"), path)
    for name, values in answers(kind, model, pd.DataFrame(expected["rows"])).items():
        if (kind, name) == ("logistic", "outlier_scores") and version < 3:
            # Labels are scored by another rule since version 3, with the same verdict on these.
            assert_array_equal(np.greater(values, 0.5), np.greater(expected[kind][name], 0.5))
        else:
            assert_allclose(values, expected[kind][name], rtol=1e-9, atol=1e-12)


def test_the_present_files_hold_every_part_of_a_linear_fit():
    regression, classifier = (parts(kind, LATEST)[0]["fit"] for kind in ("regression", "logistic"))
    assert regression["responses"][0]["noise"]["scales"]["shape"][0] > 1
    assert regression["quantiles"]
    assert classifier["responses"][0]["noise"]["label_noise"]
    for kind in ("regression", "logistic"):
        leverage = kind_of(qf.load(saved(kind, LATEST))).record.fit.leverage
        assert np.isfinite(leverage.cell_cutoffs).any()


@pytest.mark.parametrize("kind", METHODS)
@pytest.mark.parametrize("version", [1, 2])
def test_an_old_file_keeps_its_shards_and_its_notes(version, kind, path):
    header, payload = parts(kind, version)
    header["shards"][0] |= {"status": "failed", "reason": "KeyError: 'a' (vote round)"}
    header["notes"] = ["1 of 3 shards failed: 0 (KeyError: 'a' (vote round))."]
    forge(path, header, payload, version)
    model = qf.load(path)
    assert model.shards_.to_dict("records") == header["shards"]
    assert (list(model.shards_.index), model.notes_) == (header["labels"], header["notes"])


@pytest.mark.parametrize("kind", ["regression", "logistic"])
def test_an_old_linear_model_goes_on_learning_with_the_weight_of_its_rows(kind):
    model, rng = qf.load(saved(kind, 2)), np.random.default_rng(1)
    batch = pd.DataFrame({"u": rng.normal(0, 1, 600), "v": rng.normal(0, 2, 600)})
    batch.insert(1, "site", rng.choice(["north", "south", "west"], 600))
    y = 1 + 2 * batch.u - batch.v + (batch.site == "west") + rng.standard_normal(600)
    y = y if kind == "regression" else np.array(["low", "mid", "high"])[np.digitize(y, [0, 3])]
    coef, errors = model.coef_, model.stderr_
    model.partial_fit(batch, y)
    assert list(model.shards_.status) == ["ok", "ok"]
    assert (np.abs(model.coef_ - coef) < 3 * errors).all()
    assert np.median(model.stderr_ / errors) == pytest.approx(0.5**0.5, rel=0.2)


@pytest.mark.parametrize("kind", METHODS)
def test_a_loaded_model_goes_on_learning_as_the_original_does(models, kind, path):
    pair = pickle.loads(pickle.dumps(models[kind])), reloaded(models[kind], path)
    batch = make_table(900)
    for model in pair:
        model.partial_fit(batch, {"regression": batch.y, "logistic": batch.grade}.get(kind))
    assert pair[1].n_rows_ == len(TABLE) + 900
    assert answers(kind, reloaded(pair[1], path), TABLE) == answers(kind, pair[0], TABLE)


def test_tags_and_class_weights_survive(path):
    X, y = line(400)
    tags = np.column_stack([y > 0, X[:, 0] + y > 1]).astype(int)
    model = qf.RobustLogisticRegression(class_weight={1: 2.0}).fit(X, tags)
    loaded = reloaded(model, path)
    assert loaded.class_weight == {1: 2.0}
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_the_file_holds_no_training_row_and_no_module_path(path):
    X, y = line(40_000)
    sizes = []
    for model in (
        qf.RobustRegression(n_shards=4).fit(X[:400], y[:400]),
        qf.RobustRegression(n_shards=4).fit(X, y),
        qf.RobustRegression().partial_fit(X[:400], y[:400]).partial_fit(X[400:412], y[400:412]),
    ):
        qf.save(model, path)
        sizes.append(path.stat().st_size)
    assert max(sizes) < 1.05 * sizes[0]
    assert not any(value.tobytes() in path.read_bytes() for value in y[400:412])
    assert b"quorumfit." not in path.read_bytes()


@pytest.mark.parametrize(
    "levels",
    [
        ["é", "<b>\n", "1"],
        [1, "1", 2.5],
        [2**70, -1, np.inf],
        [False, True],
        [b"\xff", b""],
        [("a", 1), ("a", 2)],
        [Decimal("1.10"), Decimal("2")],
        [UUID(int=1), UUID(int=2)],
        [dt.date(2024, 1, 1), dt.date(2024, 2, 1)],
        [dt.time(8), dt.time(9, 30)],
        pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
        pd.to_timedelta([1, 2], unit="h"),
        pd.period_range("2024Q1", periods=3, freq="Q"),
        pd.interval_range(0, 1.5, 3),
    ],
    ids=lambda levels: type(levels[0]).__name__,
)
def test_levels_and_shard_labels_of_any_ordinary_type_survive(levels, path):
    codes = np.arange(120) % len(levels)
    level = pd.Categorical.from_codes(codes, pd.Index(levels, tupleize_cols=False))
    X, y = line(120)
    table = pd.DataFrame({"u\n=é": X[:, 0], "level": level})
    model = qf.RobustRegression().fit(table, y + codes, shards=level)
    loaded = reloaded(model, path)
    assert loaded.schema_ == model.schema_
    assert list(map(type, loaded.shards_.index)) == list(map(type, model.shards_.index))
    assert_array_equal(loaded.coef_names_, model.coef_names_)
    assert_array_equal(loaded.predict(table), model.predict(table))


def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(path):
    X, y = line(200)
    sites = pd.Series(list(Enum("Site", "A B")) * 100, dtype="category")
    path.write_text("earlier")
    for model, error, cause in [
        (qf.DistributedRobust(Ridge()).fit(X, y), TypeError, "learner is code"),
        (Ridge(), TypeError, "given a Ridge"),
        (qf.RobustPCA(), NotFittedError, "not fitted"),
        (qf.RobustRegression().fit(X, y, shards=sites), TypeError, "Convert it to text"),
    ]:
        with pytest.raises(error, match=cause):
            qf.save(model, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_no_message_of_an_error_is_saved(path, tmp_path_factory, monkeypatch):
    def leak(compute, shard, turn):
        if shard == 0 and turn in (2, 3):  # One round, and its retry.
            raise ValueError("cannot parse 'Ann,52000' in /private/pay.csv")
        return compute()

    with monkeypatch.context() as patch:
        sabotage(patch, leak)
        model = qf.RobustRegression(n_shards=3).fit(*line(300))
    assert "Ann" in model.shards_.reason[0]
    assert reloaded(model, path).shards_.reason[0] == "recovered after: ValueError (propose round)"
    assert b"Ann" not in path.read_bytes()

    folder = tmp_path_factory.mktemp("parts")
    for at in range(3):
        TABLE[["u", "y"]][at::3].to_parquet(folder / f"{at}.parquet")
    (folder / "1.parquet").write_bytes(b"PAR1")
    model = qf.RobustRegression().fit(folder, "y")
    reason = model.shards_.reason["1.parquet"]
    loaded = reloaded(reloaded(model, path), path)
    assert re.fullmatch(r"an error \(\w+ round\)", kept := loaded.shards_.reason["1.parquet"])
    assert loaded.notes_ == [note.replace(reason, kept) for note in model.notes_] != model.notes_


def test_the_engine_and_a_generator_stay_behind(path):
    model = qf.RobustRegression(engine=2, random_state=np.random.default_rng(0)).fit(*line(100))
    loaded = reloaded(model, path)
    assert (loaded.engine, loaded.random_state) == (None, None)


def test_any_changed_byte_or_cut_is_noticed(path):
    good = (VERSION_1 / "regression.qf").read_bytes()
    for at in [*range(100), *range(100, len(good), 23)]:
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(ModelFileError, match="damaged"):
                qf.load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"quorumfit model 99\nanything", "version 99 .* Upgrade"),
        (pickle.dumps({"coef": 1}), "not a quorumfit model"),
        (b"a,b\n1,2\n", "not a quorumfit model"),
    ],
)
def test_a_newer_or_foreign_file_is_named_as_such(content, cause, path):
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match=cause):
        qf.load(path)


OLD_FORGERIES = [
    ("regression", "kind", "os.system"),
    ("regression", "kind", "pca"),
    ("regression", "parameters.engine", 10**6),
    ("regression", "parameters.fusion", "best"),
    ("regression", "fit.center.shape", [10**12]),
    ("regression", "fit.center.shape", [-1]),
    ("regression", "fit.center.shape", [1, 2]),
    ("regression", "fit.center.dtype", "object"),
    ("regression", "fit.scale", 10**400),
    ("regression", "schema.features.0.name", {"list": []}),
    ("regression", "schema.features.1.levels", ["north"]),
    ("regression", "schema.targets", []),
    ("regression", "shards.0.status", "\ud800"),
    ("regression", "labels.0", {"period": [1, "never"]}),
    ("regression", "counts.n_rows", 0),
    ("pca", "fit.space.n_components", 4),
    ("pca", "schema.features", [{"name": "u", "kind": "number", "levels": []}]),
    ("covariance", "labels", []),
    ("logistic", "schema.targets.0.levels", [0, 1]),
]
FORGERIES = [
    ("regression", "kind", "logistic"),
    ("logistic", "kind", "regression"),
    ("pca", "kind", "covariance"),
    ("pca", "kind", "regression"),
    ("regression", "fit.unheard_of", 1),
    ("regression", "fit.scale", "wide"),
    ("regression", "fit.scaling.center", [0.0, 0.0]),
    ("regression", "fit.predictors.0.estimate.dtype", "int64"),
    ("regression", "fit.responses", []),
    ("regression", "fit.responses.0.noise.family", "os.system"),
    ("regression", "fit.shard_estimates.shape", [1, 3, 6]),
    ("regression", "counts.n_rounds", -1),
    ("regression", "shards", []),
    ("logistic", "schema.targets.0.levels", [0, 1]),
    ("logistic", "schema.features.1.levels", ["north", "north", "west"]),
    ("pca", "fit.n_components", 3),
]


def arrays(node):
    if isinstance(node, dict) and "dtype" in node:
        yield node
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from arrays(item)


@pytest.mark.parametrize("kind", METHODS | LATER_METHODS)
def test_the_shape_of_every_array_is_checked(kind, path):
    header, payload = parts(kind, LATEST)
    assert len(list(arrays(header))) > 10
    for array in arrays(header):
        array["shape"].append(1)
        forge(path, header, payload, LATEST)
        with pytest.raises(ModelFileError, match="damaged"):
            qf.load(path)
        array["shape"].pop()


@pytest.mark.parametrize(
    ("version", "kind", "keys", "value"),
    [*((1, *case) for case in OLD_FORGERIES), *((LATEST, *case) for case in FORGERIES)],
)
def test_a_file_that_contradicts_itself_is_refused_cheaply(version, kind, keys, value, path):
    header, payload = parts(kind, version)
    forge(path, header, payload, version)
    qf.load(path)
    *parents, last = (int(key) if key.isdigit() else key for key in keys.split("."))
    node = header
    for key in parents:
        node = node[key]
    node[last] = value
    forge(path, header, payload, version)
    tracemalloc.start()
    with pytest.raises(ModelFileError, match="damaged"):
        qf.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("text", [b"[" * 100_000, b"[]", b"\xff", b"{}"], ids=len)
def test_a_description_that_is_no_record_is_refused(text, path):
    forge(path, text, b"")
    with pytest.raises(ModelFileError, match="damaged"):
        qf.load(path)


def test_a_classifier_that_would_index_outside_its_classes_is_refused(path):
    model = qf.load(VERSION_1 / "logistic.qf")
    model._fit.frame.target_center[:] = 1e30
    with pytest.raises(ModelFileError, match="labels"):
        reloaded(model, path)
