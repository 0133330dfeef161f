"""Everything before a ps listens: its data, model and rules, and whether a checkpoint is of this job."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from psserver.config import usercode
from psserver.config.description import Description
from psserver.config.flags import JobFlags
from psserver.config.input_schema import InputSchema
from psserver.config.job import TABLE_FLAGS, Job, option
from psserver.config.models import NO_MODEL, is_code
from psserver.data import load, providers
from psserver.errors import InputError
from psserver.keras import facade
from psserver.server.job import first_weights, modes, settings
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.folder import Folder
from psserver.storage.schema import SavedFit, SavedJob
from psserver.store.ledger import DataPlan
from psserver.store.own_data import LevelRules
from psserver.store.rounds import RoundRules
from psserver.store.rules import Rules
from psserver.wire import codecs


@dataclass(frozen=True)
class Prepared:
    given: JobFlags
    description: Description
    rules: Rules
    model: "facade.ServedModel | None"
    architecture: str | None

    def identified(self, folder: Folder) -> "Prepared":
        identity = self.description.identity or folder.identity()
        return dataclasses.replace(self, description=dataclasses.replace(self.description, identity=identity))

    def for_checkpoint(self) -> SavedJob:
        return {
            "given": self.given.given(),
            "description": self.description.to_json(),
            "architecture": self.architecture,
        }


def prepare(given: JobFlags, checkpoint: Checkpoint | None, device: str) -> Prepared:
    before = None
    if checkpoint is not None:
        before = Description.from_json(checkpoint.state["job"]["description"])
        given = _inherit(given, JobFlags(**checkpoint.state["job"]["given"]))
        if "fit" in checkpoint.state:
            if given.model != NO_MODEL:
                raise InputError(f"{given.out} holds a job of the script {before.script}; use another --out")
            return for_script(given, checkpoint.state["fit"], before.identity)
    job = modes.resolve(given, before.job if before else None)
    if before is not None and (job.model == NO_MODEL) != (before.job.model == NO_MODEL):
        raise _mismatch("model", job, before.job)
    model, samples, compiled, architecture, facts = None, None, None, None, {}
    if job.model != NO_MODEL:
        model = _open_model(job, before, device)
        if job.init_from is not None and checkpoint is None:
            first_weights.load(job.init_from, model)
        if is_code(job.model):
            model.adopt_classes(before.classes if before else None)
        data, architecture = model.data, model.architecture()
        job = dataclasses.replace(job, task="classification" if data.classes else "regression")
        samples, facts = len(data.train), _facts(model)
        try:
            compiled = model.optimizer(job) if is_code(job.model) else None
        except InputError:
            if modes.preset(job).policy is None:  # otherwise it runs on the workers, so the ps need not understand it
                raise
            facts["own_optimizer"] = model.optimizer_class
    optimizer = settings.choose_optimizer(job, compiled)
    job = settings.complete(job, samples, *((checkpoint.step, checkpoint.samples_applied) if checkpoint else (0, 0)))
    rules = settings.rules(job, optimizer, samples)
    prepared = Prepared(
        given,
        Description(job, optimizer, **facts, identity=before.identity if before else ""),
        rules,
        model,
        architecture,
    )
    if checkpoint is not None and before is not None:
        _check_resumable(prepared, before, checkpoint)
    return prepared


def for_script(given: JobFlags, fit: SavedFit, identity: str) -> Prepared:
    """The script has the model, the data and the optimizer, so the ps needs none of them."""
    codec = "auto" if given.codec in (None, "topk") else given.codec
    job, beginning = dataclasses.replace(given.applied_to(Job()), mode="rounds", codec=codec), fit["beginning"]
    optimizer, shape = settings.choose_optimizer(job, None), beginning["sample_shape"]
    # A retracing of the step at an epoch's last, shorter batch must not be taken for a frozen worker.
    kind = LevelRules if beginning.get("owners") else RoundRules
    rounds = kind(codecs.BY_NAME.get(codec), True, fit["first_step"], relieves=False)
    rules = dataclasses.replace(settings.rules(job, optimizer, None), plan=DataPlan(**fit["plan"]), policy=rounds)
    form = None if shape is None else InputSchema(tuple(shape))
    description = Description(
        job, optimizer, form=form, own_optimizer=beginning["optimizer"], script=beginning["script"], identity=identity
    )
    return Prepared(given, description, rules, None, None)


def _facts(model: "facade.ServedModel") -> dict[str, Any]:
    data = model.data
    return {
        "model_signature": model.signature,
        "data_signature": data.signature,
        "form": data.schema,
        "classes": data.classes,
        "outputs": data.outputs,
        "threshold": model.threshold,
    }


def _inherit(given: JobFlags, earlier: JobFlags) -> JobFlags:
    """A flag left out on resuming keeps its value, unless the flag that it refines has changed."""
    if given.model is None and is_code(earlier.model):
        raise InputError(f"the checkpoint in {given.out} is of {earlier.model}; name it with --model to run it")
    for flag in ("data", "test_data"):
        if getattr(given, flag) is None and usercode.is_function(name := getattr(earlier, flag)):
            raise InputError(f"the checkpoint in {given.out} is of {name}; name it with {option(flag)} to run it")
    pairs = (
        ("mode", "max_staleness"),
        ("schedule", "decay_steps"),
        ("clip_norm", "clip_value"),
        ("clip_value", "clip_norm"),
    )
    for flag, refinement in pairs:
        if getattr(given, flag) not in (None, getattr(earlier, flag)):
            earlier = JobFlags(**earlier.given() | {refinement: None})
    if given.mode == "rounds":
        earlier = JobFlags(**earlier.given() | dict.fromkeys(modes.step_flags(earlier)))
    return given.over(earlier)


def _open_model(job: Job, before: Description | None, device: str) -> "facade.ServedModel":
    if before is not None and job.seed != before.job.seed:
        raise _mismatch("seed", job, before.job)  # the cursors count places in an order that the seed makes
    # What can be checked without TensorFlow comes first, since that takes seconds to import.
    if is_code(job.model) and not job.model.lower().endswith(".keras"):
        usercode.split(job.model)
    if before is not None:
        job = dataclasses.replace(job, task=job.task or before.job.task)
    if providers.may_use_tensorflow(job.data) or providers.may_use_tensorflow(job.test_data):
        facade.start(device, in_rounds=job.in_rounds)
    data = load.for_job(job, like=None if before is None else _form_to_resume(job, before))
    if before is not None and data.signature != before.data_signature:
        raise _mismatch("data", job, before.job, f"{data.signature}, expected {before.data_signature}")
    return facade.build(job, data, device, is_new=before is None)


def _form_to_resume(job: Job, before: Description) -> InputSchema | None:
    for flag in (*TABLE_FLAGS, "image_size"):
        if getattr(job, flag) != getattr(before.job, flag):
            raise _mismatch(flag, job, before.job)
    return before.form


def _check_resumable(now: Prepared, before: Description, checkpoint: Checkpoint) -> None:
    job = now.description.job
    if now.model and (difference := now.model.difference(checkpoint.layout, before.model_signature)):
        raise _mismatch("model", job, before.job, difference)
    if (name := now.description.optimizer.name) != before.optimizer.name:
        raise _mismatch("optimizer", Job(optimizer=name, out=job.out), Job(optimizer=before.optimizer.name))
    plan, cursor = now.rules.plan, checkpoint.state["coordinator"]["cursor"]
    if plan is not None and cursor > plan.total:
        raise InputError(f"the checkpoint in {job.out} is past epoch {job.epochs} already; raise --epochs")


def _mismatch(flag: str, job: Job, before: Job, detail: str = "") -> InputError:
    return InputError(
        f"cannot resume {job.out} with a different {flag}: {option(flag)} is {getattr(job, flag)}, and the "
        f"checkpoint is of {getattr(before, flag)}{f' ({detail})' if detail else ''}; use another --out"
    )
