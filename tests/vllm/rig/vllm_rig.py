def choose():
    return "vllm_rig_platform.RigPlatform"


def inspect_models_in_process():
    """vLLM starts an interpreter to inspect each model class, only so as not to initialise CUDA."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
