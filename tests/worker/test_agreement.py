import dataclasses

import pytest

import idl
from psserver.config.description import Description
from psserver.config.flags import JobFlags
from psserver.config.job import Job
from psserver.errors import InputError
from psserver.optim.optimizers import Optimizer
from worker.agreement import check_same_job, job_for_worker


def ps(**flags):
    return Description(Job(**flags), Optimizer("adam", 0.002))


def test_worker_takes_the_ps_job_but_may_choose_its_own_codec():
    job = job_for_worker(
        JobFlags(codec="topk", learning_rate=0.002), JobFlags(model="cnn"), ps(model="mlp", batch_size=7)
    )
    assert (job.model, job.batch_size, job.codec) == ("mlp", 7, "topk")


@pytest.mark.parametrize("model", ["/ps/model.py:build", "/ps/model.keras"])
def test_worker_runs_a_model_file_only_if_it_names_it_itself(model):
    with pytest.raises(InputError, match="only if its own --model or spec names it"):
        job_for_worker(JobFlags(), JobFlags(), ps(model=model))
    assert job_for_worker(JobFlags(), JobFlags(model="/mine.py:f"), ps(model=model)).model == "/mine.py:f"
    assert job_for_worker(JobFlags(model="/mine.py:f"), JobFlags(), ps(model=model)).model == "/mine.py:f"


def test_worker_runs_a_data_function_only_if_it_names_it_itself():
    with pytest.raises(InputError, match="only if its own --data or spec names it"):
        job_for_worker(JobFlags(), JobFlags(), ps(data="/ps/source.py:load"))
    assert job_for_worker(JobFlags(), JobFlags(data="/mine.py:f"), ps(data="/ps/source.py:load")).data == "/mine.py:f"


def test_flag_that_the_ps_decides_is_not_silently_ignored():
    with pytest.raises(InputError, match="--batch-size is 8 here but 64 on the ps"):
        job_for_worker(JobFlags(batch_size=8), JobFlags(), ps())


def test_worker_in_rounds_may_have_its_own_batch_size():
    assert job_for_worker(JobFlags(batch_size=8), JobFlags(), ps(mode="rounds")).batch_size == 8


def test_ps_that_comes_back_with_another_job_is_noticed():
    check_same_job(ps(), idl.Description(job=ps(epochs=99).to_json()))
    with pytest.raises(InputError, match="different --data"):
        check_same_job(ps(), idl.Description(job=dataclasses.replace(ps(), data_signature="x").to_json()))
