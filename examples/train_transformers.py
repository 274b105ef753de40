"""Fine-tune DistilGPT2 on the times tables. Stop it, and go on with another batch size.

    python examples/train_transformers.py checkpoints --batch-size 8 --stop-after 3
    python examples/train_transformers.py checkpoints --batch-size 16

The second run trains on just the sentences that the first had not reached. The model, 350 MB, is
downloaded from the Hugging Face Hub. Its embeddings and all blocks but the last stay frozen.
"""

import argparse
from pathlib import Path

import transformers
from transformers.trainer_utils import get_last_checkpoint

from seekloader.integrations.transformers import Trainer

MODEL = "distilbert/distilgpt2"


class Report(transformers.TrainerCallback):
    def __init__(self, stop_after):
        self.stop_after = stop_after

    def on_step_end(self, args, state, control, train_dataloader, **_):
        if state.is_world_process_zero:
            rows = train_dataloader.indices_at(train_dataloader.last_batch.step)
            print(f"step {state.global_step}: rows {rows}")
        if state.global_step == self.stop_after:
            control.should_save = control.should_training_stop = True


def main(folder, batch_size, stop_after):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model.requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    sentences = [f"{a} times {b} is {a * b}." for a in range(2, 10) for b in range(2, 9)]

    trainer = Trainer(
        model,
        transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            learning_rate=3e-4,
            logging_steps=1,
            save_total_limit=1,
            disable_tqdm=True,
            report_to=[],
        ),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(sentence) for sentence in sentences],
        callbacks=[Report(stop_after)],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if folder.exists() else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--batch-size", type=int, default=8, help="on each process")
    parser.add_argument("--stop-after", type=int, help="stop at this step, as if preempted")
    main(**vars(parser.parse_args()))
