"""Fine-tunes KerasHub's ResNet-18 on class folders, in one process and on two workers: `pretrained FOLDER`.

FOLDER has train/CLASS/IMAGE and test/CLASS/IMAGE. Run as `pretrained.py FOLDER train`, this is the script itself.
It needs `pip install keras-hub huggingface-hub safetensors 'keras<3.16'`, since KerasHub 0.32 fails on Keras 3.16.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

_PRESET, _SIDE, _EPOCHS = "hf://timm/resnet18.a1_in1k", 64, 2


def train(folder: Path) -> None:
    import keras
    import keras_hub

    from psserver.keras import fit, is_chief

    def part(name: str) -> tuple[np.ndarray, np.ndarray]:
        batches = keras.utils.image_dataset_from_directory(
            folder / name, image_size=(_SIDE, _SIDE), seed=0, verbose=False
        )
        return tuple(map(np.concatenate, zip(*batches.as_numpy_iterator(), strict=True)))

    keras.utils.set_random_seed(0)
    (x, y), marks = part("train"), []
    model = keras_hub.models.ImageClassifier.from_preset(_PRESET, num_classes=int(y.max()) + 1, load_weights=False)
    model.backbone.set_weights(keras_hub.models.Backbone.from_preset(_PRESET).get_weights())
    model.preprocessor.image_size = _SIDE, _SIDE
    rate = keras.optimizers.schedules.CosineDecay(0.001, _EPOCHS * len(x) // 64)
    model.compile(keras.optimizers.Adam(rate))
    first = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: marks or marks.append(time.monotonic()))
    fit(model, x, y, batch_size=64, epochs=_EPOCHS, verbose=0, callbacks=[first])
    if is_chief():
        seconds = time.monotonic() - marks[0]
        print(f"{seconds:.1f} s from the first step, accuracy {model.evaluate(*part('test'), 250, verbose=0)[1]:.3f}")


def _measure(launcher: list[str], folder: str) -> None:
    peaks: dict[int, tuple[str, int]] = {}
    script = [*launcher, __file__, str(Path(folder).resolve()), "train"]
    with tempfile.TemporaryDirectory() as scratch, psutil.Popen(script, cwd=scratch, stdout=subprocess.PIPE) as top:
        while top.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in top.children(recursive=True) or [top]:
                    role = "ps" if "psserver.server.command" in process.cmdline() else "script"
                    peaks[process.pid] = max(peaks.get(process.pid, (role, 0)), (role, process.memory_info().rss))
            time.sleep(0.2)
        memory = ", ".join(f"{role} {size >> 20:,} MiB" for role, size in peaks.values() if size >> 27)
        summaries = (json.loads(path.read_text()) for path in Path(scratch).rglob("summary.json"))
        job = "".join(f"; train_seconds {each['train_seconds']:.1f}, {each['throughput']}" for each in summaries)
        print(f"{top.stdout.read().decode().strip()}; peak memory: {memory}{job}", flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        train(Path(sys.argv[1]))
    else:
        for way in ([sys.executable, "-P"], [str(Path(sys.executable).with_name("psctl")), "run", "--workers=2"]):
            _measure(way, sys.argv[1])
