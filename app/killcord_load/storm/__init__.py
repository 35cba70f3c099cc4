"""`killcord storm`: patient clients beside others that hang up. docs/storm.md is its manual."""

from killcord_load.storm.plan import StormPlan
from killcord_load.storm.report import PatientFailure, StormProgress, StormReport
from killcord_load.storm.run import run_storm

__all__ = ["PatientFailure", "StormPlan", "StormProgress", "StormReport", "run_storm"]
