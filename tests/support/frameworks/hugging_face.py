"""An ordinary Trainer script with a tiny GPT-2. It hangs, once, at each point named in --holds."""

import argparse
import time
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--holds", type=Path)
options = parser.parse_args()


def hold(name):
    if (options.holds / name).exists():
        (options.holds / name).unlink()
        print(f"holding at {name}")
        saver = next(c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
        while not saver.jit_manager.is_checkpoint_requested:
            time.sleep(0.05)


class Holds(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, optimizer, **_):
        # The model is on disk by then, and the optimizer is not.
        optimizer.optimizer.register_state_dict_pre_hook(
            lambda _: hold(f"save-{state.global_step}")
        )

    def on_step_end(self, args, state, control, **_):
        hold(f"batch-{state.global_step}")


transformers.set_seed(0)
texts = (torch.randint(16, (80, 1)) + torch.arange(8)) % 16
rows = [{"input_ids": text, "labels": text} for text in texts]
config = transformers.GPT2Config(
    vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    transformers.TrainingArguments(
        options.output_dir,
        max_steps=40,
        learning_rate=0.01,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_steps=8,
        eval_strategy="steps",
        eval_steps=10,
        dataloader_num_workers=1,
        enable_jit_checkpoint=True,
        use_cpu=True,
        report_to="none",
    ),
    train_dataset=rows[:64],
    eval_dataset=rows[64:],
    callbacks=[Holds()],
)
trainer.train(resume_from_checkpoint=options.resume_from_checkpoint)
