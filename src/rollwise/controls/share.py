"""Brief controls: what is left for them of a fifth of the run. It is counted in tokens, so timing moves no verdict."""

from rollwise.config.run import ControlSettings
from rollwise.ledger import compute
from rollwise.runs.folder import RunFolder
from rollwise.storage.files import Journal
from rollwise.storage.rows import Rows, is_response
from rollwise.training.job import Job

_SHARE_OF_TRAINING = 1 / 4  # which is a fifth of both together
_SAMPLED_TOKEN = 3  # it takes as long as this many tokens of a forward pass
_IDLE_ROWS = 16  # a step of decoding reads all weights, which takes as long as this many rows more


def affordable(job: Job, folder: RunFolder, full_room: int) -> ControlSettings:
    """The run's settings, with less room and without pass@k where those would cost too much. Room comes first."""
    assert job.held_out is not None
    settings = job.config.controls
    prompt = job.held_out.longest_prompt
    limit = job.decoding.max_tokens
    curve = [Journal(path, is_response).read() for path in folder.evaluations()] or [[]]
    costs = [_cost(responses, prompt) for responses in curve]
    examples = costs[0] + costs[-1]  # the trained model writes them, and the untrained one answers after them
    spare = _SHARE_OF_TRAINING * compute(job.ledger.totals()) - sum(costs) - examples

    cut_off = sum(response["truncated"] for response in curve[0])
    per_token_of_room = 2 * _SAMPLED_TOKEN * (cut_off + _IDLE_ROWS)  # without examples, and with them
    room = min(int(spare / per_token_of_room), full_room)
    if room < min(2 * limit, full_room):  # too little to show anything
        room = limit
    else:
        spare -= room * per_token_of_room
    samples = settings.samples if spare >= settings.samples * (costs[0] + costs[-1]) else 0
    return settings.model_copy(update={"max_tokens": room, "samples": samples})


def _cost(responses: Rows, prompt: int) -> float:
    """Of one evaluation, in the unit of `compute`."""
    lengths = [len(response["token_ids"]) for response in responses]
    return len(lengths) * prompt + _SAMPLED_TOKEN * (sum(lengths) + _IDLE_ROWS * max(lengths, default=0))
