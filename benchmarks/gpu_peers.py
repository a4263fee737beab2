"""The stages of `gpu.py` that give others the same work: plain transformers, and vLLM and TRL where they are there."""

import importlib.metadata
from importlib.util import find_spec

import numpy as np
import torch
import transformers
from gpu_stages import STEPS, alternating, note_steps
from workloads import LR, SAMPLES


def plain(bench, figures):
    _plain_steps(bench, figures, bench.model, "step")


def hybrid_plain(bench, figures):
    _plain_steps(bench, figures, bench.hybrid, "hybrid_step")


def _plain_steps(bench, figures, folder, stage):
    """The steps of that stage: one call of `generate` for all answers, and a backward pass over whole sequences.

    The weights are float32 under autocast, as ours are. It samples from a copy in the precision of arithmetic.
    """
    dtype = bench.machine(folder).dtype
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=torch.float32, device_map=bench.device)
    sampler = model if dtype == torch.float32 else load(folder, dtype=dtype, device_map=bench.device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    scaler = torch.amp.GradScaler(bench.device, enabled=dtype == torch.float16)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each length
    length = bench.max_tokens
    marks = [bench.clock()]
    for own in np.split(bench.prompts(STEPS * bench.groups), STEPS):
        prompts = torch.from_numpy(own).long().repeat_interleave(SAMPLES, 0).to(bench.device)
        sequences = sampler.generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=True, top_k=0, max_new_tokens=length
        )
        advantages = torch.tensor(alternating(sequences), device=bench.device) * 2 - 1
        size = _micro_batch(bench)
        for ids, advantage in zip(sequences.split(size), advantages.split(size), strict=True):
            answers = ids[:, prompts.shape[1] :]
            with torch.autocast(bench.device, dtype, enabled=dtype != torch.float32):
                logits = model(ids[:, :-1], logits_to_keep=answers.shape[1], use_cache=False).logits
                surprises = torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
            scaler.scale((surprises.view_as(answers).mean(1) * advantage).sum() / len(sequences)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if sampler is not model:
            sampler.load_state_dict(model.state_dict())
        marks.append(bench.clock())
        _compare(bench, figures, marks, stage)


def _micro_batch(bench):
    return SAMPLES if bench.groups != 8 else 2  # smaller on a small card


def _compare(bench, figures, marks, stage):
    """`marks` are the times before the first step and after each one so far."""
    note_steps(bench, figures, np.diff(marks).tolist())
    if (ours := bench.report[stage].get("step_seconds")) and "step_seconds" in figures:
        figures["rollwise_is_times_as_fast"] = round(figures["step_seconds"] / ours, 2)


def vllm(bench, figures):
    """The rollouts of the stage `decode`, with log-probs and without text."""
    if bench.small or not find_spec("vllm"):
        return "skipped"
    from vllm import LLM, SamplingParams

    figures["version"] = importlib.metadata.version("vllm")
    engine = LLM(bench.model, max_model_len=bench.prompt_tokens + bench.max_tokens, gpu_memory_utilization=0.8)

    def rollout(prompts, max_tokens):
        params = SamplingParams(n=SAMPLES, max_tokens=max_tokens, logprobs=0, detokenize=False)
        outputs = engine.generate([{"prompt_token_ids": row.tolist()} for row in prompts], params, use_tqdm=False)
        return sum(len(answer.token_ids) for output in outputs for answer in output.outputs)

    prompts = bench.prompts(bench.groups + 2)  # none twice, since vLLM remembers them
    rollout(prompts[:1], 16)
    for own in (prompts[1:2], prompts[2:]):
        began = bench.clock()
        rate = rollout(own, bench.max_tokens) / (bench.clock() - began)
        rows = f"{len(own) * SAMPLES}_rows"
        ours = bench.report["decode"].get(rows)
        ratio = {"rollwise_is_times_as_fast": round(ours["tokens_per_second"] / rate, 2)} if ours else {}
        figures[rows] = {"tokens_per_second": round(rate)} | ratio
    return None


def trl(bench, figures):
    """The steps of the stage `step`, with the same precision and no checkpointing, and with vLLM if it is there."""
    if not find_spec("trl"):
        return "skipped"
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    figures["version"] = importlib.metadata.version("trl")
    figures["with_vllm"] = not bench.small and bool(find_spec("vllm"))
    marks = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            marks.append(bench.clock())

        def on_step_end(self, *_, **__):
            marks.append(bench.clock())
            _compare(bench, figures, marks, "step")

    micro_batch = _micro_batch(bench)
    dtype = bench.machine(bench.model).dtype
    config = GRPOConfig(
        output_dir=str(bench.folder / "trl"),
        use_cpu=bench.small,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=bench.groups * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=bench.max_tokens,
        max_steps=STEPS,
        learning_rate=LR,
        beta=0.0,
        use_vllm=figures["with_vllm"],
        vllm_mode="colocate",
        vllm_enable_sleep_mode=True,
        vllm_max_model_length=bench.prompt_tokens + bench.max_tokens,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(bench.model, alternating, config, Dataset.from_list(bench.rows()), callbacks=[Clock()]).train()
    return None
