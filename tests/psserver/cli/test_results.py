"""Export, evaluate and --init-from, on checkpoints of models as a ps prepares them."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from psserver.cli.main import parser
from psserver.config.flags import JobFlags
from psserver.errors import InputError
from psserver.server.job.preparation import prepare
from psserver.storage.folder import Folder
from tests import models
from tests.files import stripes
from tests.psserver.store.rig import Rig

X, Y = stripes(40, 0)
CLASSES = ["a", "b", "c", "d"]


def psctl(*arguments):
    args = parser().parse_args(list(map(str, arguments)))
    args.action(args)


def prepared(folder, model, **flags):
    np.savez(folder / "data.npz", x=X, y=np.array(CLASSES)[Y])
    name = model if model in ("cnn", "sparse") else f"{models.__file__}:{model}"
    return prepare(JobFlags(model=name, data=str(folder / "data.npz"), out=str(folder), **flags), None, "cpu")


@pytest.fixture(scope="module", params=["cnn", "sparse", "assorted", "custom"])
def job(request, tmp_path_factory):
    """A folder with a checkpoint, the model's name, and the model with that checkpoint's weights."""
    folder = tmp_path_factory.mktemp("job")
    ready, random = prepared(folder, request.param), np.random.default_rng(0)
    rig = Rig(tensors=ready.model.layout)
    saved = rig.store.checkpoint(ready.for_checkpoint())
    saved.arrays = [w + (0.01 * random.random(w.shape)).astype(w.dtype) for w in ready.model.weights.read()]
    ready.model.load(saved.arrays)
    Folder(str(folder)).save(saved)
    return folder, request.param, ready.model


def test_every_format_gives_the_same_outputs_and_the_class_names(job):
    folder, _, model = job
    inputs = X.reshape(40, *model.input_shape).astype("f4")
    psctl("export", folder)
    psctl("export", folder / "checkpoint-00000001.ckpt", "--format", "savedmodel", "-o", folder / "served")
    psctl("export", folder, "-o", folder / "weights.npz")
    loaded = keras.saving.load_model(folder / "step-0.keras", vars(models), compile=False)
    served = tf.saved_model.load(str(folder / "served"))
    for outputs in (loaded(inputs), served.serve(inputs)):
        np.testing.assert_allclose(outputs, model.infer(inputs), atol=1e-5)
    with np.load(folder / "weights.npz") as saved, zipfile.ZipFile(folder / "step-0.keras") as archive:
        *weights, classes = saved.values()
        names = [archive.read("classes.json"), (folder / "served/assets.extra/classes.json").read_bytes()]
    assert [list(classes), *map(json.loads, names)] == [CLASSES] * 3
    np.testing.assert_equal(weights, model.weights.read())


def test_evaluate_scores_the_jobs_test_data_or_any_other(job, capsys):
    folder, _, model = job
    psctl("evaluate", folder, "--json")
    assert json.loads(capsys.readouterr().out) == pytest.approx({"step": 0, "samples": 8, **model.evaluate()})
    psctl("evaluate", folder, "--test-data", folder / "data.npz")
    assert "on 40 samples: test accuracy" in capsys.readouterr().out


def test_new_job_starts_from_a_folder_or_any_export(job, tmp_path):
    folder, name, model = job
    for source in (folder, tmp_path / "m.keras", tmp_path / "m.npz"):
        if source != folder:
            psctl("export", folder, "-o", source)
        started = prepared(tmp_path, name, init_from=str(source), seed=1).model
        np.testing.assert_equal(started.weights.read(), model.weights.read())
    with pytest.raises(InputError, match=r"--init-from .* has"):
        prepared(tmp_path, "small", init_from=str(source))
