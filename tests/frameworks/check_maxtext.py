"""MaxText's own trainer, unedited, under `shardkeep run`."""

import json
import signal
import time

import pytest

from tests.frameworks.programs import Program, has_checksums, needs_namespace, steps

pytestmark = [needs_namespace, pytest.mark.timeout(900)]

# All else is as in MaxText's `base.yml`, its settings for checkpoints too.
OFF_THE_CLOUD = """
    enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
    enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false
    enable_rolling_window_goodput=false enable_tensorboard=false skip_jax_distributed_system=true
"""
TINY = """
    hardware=cpu dataset_type=synthetic attention=dot_product dtype=float32 log_config=false
    base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=2 base_num_query_heads=2
    base_num_kv_heads=2 head_dim=16 vocab_size=128 max_target_length=16 per_device_batch_size=1
    learning_rate=1e-3 learning_rate_schedule_steps=200 sharding_tolerance=1 checkpoint_period=3
"""


def train(folder, name, *, until, run="run", on_engine):
    settings = [
        *(OFF_THE_CLOUD + TINY).split(),
        f"base_output_directory={folder}",
        f"run_name={run}",
        f"metrics_file={folder / name}.jsonl",
        f"steps={until}",
    ]
    arguments = ["-m", "maxtext.trainers.pre_train.train", *settings]
    return Program(folder, name, arguments, on_engine=on_engine)


def losses(folder, name):
    records = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    return {int(record["step"]): record["learning/loss"] for record in records}


def test_maxtext_is_killed_and_resumes_with_the_losses_of_plain_orbax(tmp_path):
    run = tmp_path / "run/checkpoints"
    with train(tmp_path, "killed", until=1_000_000, on_engine=True) as killed:
        while max(steps(run), default=0) < 6:
            assert killed.process.poll() is None, killed.output()[-6000:]
            time.sleep(0.02)
    assert killed.process.returncode == -signal.SIGKILL
    survivor = steps(run)[-1]
    # The kill may have come between the survivor's commit and its line in the log.
    assert killed.engine_did("saved", run / "3"), killed.engine_log()
    assert has_checksums(run / str(survivor))

    resumed = train(tmp_path, "resumed", until=survivor + 5, on_engine=True).finish()
    assert resumed.engine_did("restored", run / str(survivor)), resumed.engine_log()
    assert has_checksums(run / str(survivor + 4))

    end = survivor + 9
    train(tmp_path, "continued", until=end, on_engine=False).finish()
    assert not has_checksums(run / str(end - 1))

    train(tmp_path, "unbroken", until=end, run="control", on_engine=False).finish()
    wanted = losses(tmp_path, "unbroken")
    # With equal losses, a resume from the wrong step would pass.
    assert len(set(wanted.values())) >= end - 1
    assert losses(tmp_path, "resumed") == {n: wanted[n] for n in range(survivor + 1, survivor + 5)}
    assert losses(tmp_path, "continued") == {n: wanted[n] for n in range(survivor + 5, end)}
