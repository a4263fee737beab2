"""What the processes of `forks.py` start with. It is not for a test to import."""

# ruff: noqa: E402
import gc

gc.set_threshold(50_000)  # as in conftest.py

import peft  # noqa: F401
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import rollwise.cli.train
import rollwise.trainer  # noqa: F401
from rollwise.runs.report.charts import Chart

transformers.LlamaForCausalLM, transformers.PreTrainedTokenizerFast  # noqa: B018 (imported on first use)
get_checkpoint_conversion_mapping("llama")  # its table of all families is compiled on first use
Chart.svg = lambda _: ""  # as in conftest.py
gc.freeze()  # a search for garbage would write to every page, and so copy it
