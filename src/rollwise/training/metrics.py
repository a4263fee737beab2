"""What each key of `metrics.jsonl` means. The names are TRL's wherever the meaning is. A `*` stands for a name."""

METRICS: dict[str, dict[str, str]] = {
    "Every step": {
        "step": "Steps finished.",
        "epoch": "Problems drawn, over the number of problems.",
        "learning_rate": "Of this step's updates.",
        "step_time": "Seconds for the step, without evaluation and saving.",
        "tokens_per_second": "Generated tokens over `step_time`.",
    },
    "The first round of answers, before any filter": {
        "reward": "The mean of the rewards' weighted sum.",
        "reward_std": "Its standard deviation.",
        "accuracy": "The share of judged answers that are correct.",
        "entropy": "The true one, in nats a token. On vLLM the sampled tokens' surprise estimates it.",
        "frac_reward_zero_std": "The share of groups whose rewards are all equal.",
        "completions/mean_length": "Tokens in an answer.",
        "completions/clipped_ratio": "The share that reached the length limit.",
        "completions/left_out_ratio": "The share that a failed reward or server left unjudged.",
        "agent/turns": "Turns in an episode.",
        "agent/calls": "Calls of tools, or searches, in an episode.",
    },
    "The same for each part of a mixture that the step drew from": {
        "mixture/*/prompts": "Its prompts in the step.",
        "mixture/*/reward": "The mean of its rewards' weighted sum.",
        "mixture/*/accuracy": "The share of its judged answers that are correct.",
        "mixture/*/frac_reward_zero_std": "The share of its groups whose rewards are all equal.",
        "mixture/*/completions/mean_length": "Tokens in an answer.",
    },
    "Each reward, over all answers": {
        "rewards/*/mean": "Its own value, before its weight. In a mixture, `*` is `PART/NAME`.",
        "rewards/*/errors": "Answers on which it raised.",
        "rewards/*/timeouts": "Answers on which it ran out of time.",
    },
    "Learning": {
        "effective/prompts": "The share of drawn prompts with some advantage; `signal` on the terminal.",
        "effective/prompts_fresh": "The same without replay.",
        "effective/step": "1 if the step had any advantage.",
        "effective/step_fresh": "The same without replay.",
        "loss": "The mean over the step's updates. On fresh samples it is near 0 by construction. "
        "Under `sft` it is the cross-entropy.",
        "grad_norm": "Before clipping.",
        "aux_loss": "The router's load-balancing loss, where `loss.router_aux` adds it.",
        "kl": "From the initial model, for a trained token, under `loss.kl`.",
        "clip_ratio/region_mean": "The share of trained tokens that GRPO's loss clips, even under another loss.",
        "sampling/sampling_logp_difference/mean": "Between the sampler's log-probs and the learner's.",
        "updates/taken": "Optimiser steps.",
        "updates/non_finite": "Updates skipped for a gradient that is not finite.",
    },
    "Running totals": {
        "tokens/generated": "Sampled as answers, whether or not they were trained.",
        "tokens/discarded": "The part of those that a filter or resampling threw away.",
        "tokens/decoded": "Rows that a sampler ran for answers and summaries. Those that agree so far share one.",
        "tokens/prefilled": "Read by a sampler, also for summaries and again after an eviction.",
        "tokens/summary": "Written to summarise states.",
        "tokens/trained": "Carried a loss, once for each update.",
        "tokens/replayed": "The part of those that came from a buffer.",
        "tokens/learner": "Passed through the learner or the reference model, once where prompts or answers agree.",
        "tokens/backward": "The part of those that had a backward pass too.",
        "tokens/observed": "Appended by an agent's environment.",
        "calls/verifier": "Answers scored.",
        "calls/tool": "Calls of tools, and searches.",
        "calls/tool_failed": "Those that failed.",
        "evictions": "Segments and sequences that had to leave the KV cache.",
        "seconds/*": "Wall time by stage: sample, score, credit (the algorithm's own work), learn, embed, summarise.",
    },
    "Replay": {
        "*/records": "In the buffer of `replay`, `rehearse`, `imitate` or `review`.",
        "*/bytes": "Their memory.",
        "*/evicted_unused": "Records that left the buffer without ever being trained.",
        "replay/age": "Optimiser steps since a replayed token was sampled.",
        "replay/ratio": "Its mean importance ratio.",
        "replay/clipped": "The share of replayed tokens that are clipped.",
    },
    "EFRame": {
        "samples/*": "Answers of each category: regular, no_signal, high_quality, low_quality.",
        "prompts/hard": "Prompts without a correct answer in the first round.",
        "prompts/rescued": "Those for which exploration found one.",
        "entropy/control": "The output of the entropy controller, from -1 to 1.",
        "explore/temperature": "The temperature of exploration that follows from it.",
        "rehearse/volume": "The factor on a rehearsal's size that follows from it.",
    },
    "auto": {
        "adaptive/answers": "Answers for a prompt, in both rounds.",
        "review/volume": "The factor on reviews: 1, or less while review backs off.",
    },
    "Graphs": {
        "graph/merge_rate": "The share of inner nodes that joined another's class.",
        "graph/largest_class": "Nodes in the largest class.",
        "graph/states_per_token": "Distinct states over generated tokens.",
        "graph/budget_moved": "Children that redundant nodes gave up to novel ones.",
        "graph/tokens_saved": "Tokens that sampling each path alone would have cost more.",
        "graph/leaves": "Answers in a graph.",
        "graph/mean_depth": "Edges in an answer.",
    },
    "A line for each evaluation": {
        "eval/*": "The keys of [an evaluation](../evaluation.md), and the accuracy of each `data_source`.",
        "eval/*/accuracy": "Of a held-out set that has a name. It also has `low`, `high`, `problems` and `reward`.",
    },
}

_OF_ALGORITHMS = ("Replay", "EFRame", "auto", "Graphs")
# What the loop reports itself, and an algorithm therefore cannot.
RESERVED = [key for group, keys in METRICS.items() if group not in _OF_ALGORITHMS for key in keys]
