"""Getting our module into the Ray actor that runs the PPO trainer.

An actor on a running cluster inherits no variables. Without ours it would train on verl's own
loader, and nothing in that process could say so.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

VARIABLE, MODULE = "VERL_USE_EXTERNAL_MODULES", "seekloader.integrations.verl"
_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # `ray job submit` puts the job's settings in it


def runtime_env(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around the function whose result verl passes to `ray.init`."""
    environment = original(*args, **kwargs)
    of_job = _value_in(json.loads(os.environ.get(_JOB, "{}")).get("runtime_env"))
    if of_job is None:  # Ray refuses a variable that both the job and its driver set.
        environment.setdefault("env_vars", {})[VARIABLE] = _with_ours(os.environ.get(VARIABLE))
    config = args[0] if args else kwargs.get("config")
    ray_init = ((config or {}).get("ray_kwargs") or {}).get("ray_init") or {}
    of_config = _value_in(ray_init.get("runtime_env"))
    for where, value in (("the Ray job's", of_job), ("ray_kwargs.ray_init's", of_config)):
        if value is not None and MODULE not in value.split(","):
            raise _unreached(
                f"{where} runtime_env sets {VARIABLE} to {value!r}. Add {MODULE} to it."
            )
    return environment


def run_ppo(original: Callable[..., Any], config: Any, task_runner_class: Any) -> Any:
    """If the program has started Ray itself, verl builds no runtime environment."""
    if (ray := _running_ray()) is not None:
        modules = _with_ours(_value_in(ray.get_runtime_context().runtime_env), os.getenv(VARIABLE))
        task_runner_class = _Runner(task_runner_class, modules)
    return original(config, task_runner_class)


def check_unwrapped_run() -> None:
    """verl's entry point runs as the program, so its `run_ppo` is out of reach."""
    if (ray := _running_ray()) is None:
        return
    if MODULE not in (_value_in(ray.get_runtime_context().runtime_env) or "").split(","):
        raise _unreached(
            "Ray was started before verl's entry point, so an actor may lack the variable. Pass "
            f'ray.init() runtime_env={{"env_vars": {{"{VARIABLE}": "{MODULE}"}}}}.'
        )


class _Runner:
    """An actor class whose actors, and theirs in turn, have the variable."""

    def __init__(self, actor_class: Any, modules: str) -> None:
        self._class, self._modules = actor_class, modules

    def options(self, **options: Any) -> Any:
        # Ray would replace the environment that the class was declared with, not add to it.
        declared = getattr(self._class, "_default_options", {}).get("runtime_env")
        environment = dict(options.pop("runtime_env", None) or declared or {})
        modules = _with_ours(_value_in(environment), self._modules)
        environment["env_vars"] = {**environment.get("env_vars", {}), VARIABLE: modules}
        return self._class.options(**options, runtime_env=environment)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        return self.options().remote(*args, **kwargs)


def _running_ray() -> Any:
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


def _value_in(environment: Mapping[str, Any] | None) -> str | None:
    value: str | None = ((environment or {}).get("env_vars") or {}).get(VARIABLE)
    return value


def _with_ours(*values: str | None) -> str:
    names = [name for value in values if value for name in value.split(",")]
    return ",".join(dict.fromkeys([*filter(None, names), MODULE]))


def _unreached(cause: str) -> RuntimeError:
    return RuntimeError(
        f"{MODULE} is on here, but the trainer would use verl's own loader: {cause}"
    )
