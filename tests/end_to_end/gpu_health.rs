//! GPUs that fail, as the stand-in NVML library tells it.
