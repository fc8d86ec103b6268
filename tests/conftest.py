import gc
import os
from importlib.metadata import version

from packaging.version import Version

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"
# Compiling, lowering and collecting garbage are most of the time.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS"] = "0"
if Version("0.6") <= Version(version("jaxlib")) < Version("0.11.1"):  # XLA aborts on a flag that it lacks.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
gc.set_threshold(100_000)
