"""vLLM's command with the stand-ins. Each process that it spawns imports this file, and so has them too.

python -m maint.vllm_on_cpu.command serve FOLDER ...
"""

from vllm.entrypoints.cli.main import main

from . import stand_ins  # noqa: F401

if __name__ == "__main__":
    main()
