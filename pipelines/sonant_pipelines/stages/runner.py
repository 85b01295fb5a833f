"""Runs a stage with validated params, under the run lock."""

from importlib import import_module

from sonant.errors import SonantError
from sonant_pipelines.integrations.ray.tasks import use_ray_executor
from sonant_pipelines.project import layout
from sonant_pipelines.project.checkpoints import delete_finished_checkpoints
from sonant_pipelines.project.layout import Stage
from sonant_pipelines.project.params import read_yaml, validate_params
from sonant_pipelines.project.run_lock import acquire_stage_lock
from sonant_pipelines.project.upgrade import PIPELINE_TEMPLATE
from sonant_pipelines.runtime.signals import start_dvc_watchdog


def run_stage(name: Stage) -> None:
    start_dvc_watchdog()
    before = read_yaml(layout.PARAMS)
    params = validate_params(before, str(layout.PARAMS))
    with acquire_stage_lock(), use_ray_executor(params.compute.device):
        delete_finished_checkpoints(name)
        import_module(f"sonant_pipelines.stages.{name}").run(params)
    # DVC reads the params when a stage ends, and would record these outputs under the edited values.
    after = read_yaml(layout.PARAMS) or {}
    for section in read_yaml(PIPELINE_TEMPLATE)["stages"][name].get("params", ()):
        if before.get(section) != after.get(section):
            raise SonantError(f"{section} in {layout.PARAMS} was edited while {name} ran. Run it again.")
