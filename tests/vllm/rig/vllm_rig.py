def choose():
    return "vllm_rig_platform.RigPlatform"
