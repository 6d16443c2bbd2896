"""DPO against TRL's `DPOTrainer`, where the trl extra is installed."""

import pytest
import torch
import transformers

from tests.finetuning import chats
from tests.finetuning.test_objectives import REPLIES, STEPS
from tests.models import assert_matches

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


def trl_log(folder, records, output):
    config = trl.DPOConfig(
        output_dir=str(output),
        beta=0.02,
        per_device_train_batch_size=len(records),
        max_steps=3,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        adam_epsilon=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    data = datasets.Dataset.from_list(records)
    trainer = trl.DPOTrainer(model, reference, args=config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[:3]


def test_dpo_has_trls_loss_norm_margin_and_accuracy(chat_model, tmp_path):
    records = chats.pairs(REPLIES)
    data = chats.write(tmp_path / "pairs.jsonl", records)
    steps = chats.finetune(1, f"--load {chat_model} --data-path {data} --objective dpo --dpo-beta 0.02", STEPS).steps
    ours = {
        "loss": [step.loss for step in steps],
        "grad_norm": [step.grad_norm for step in steps],
        "rewards/margins": [step.statistics["reward margin"] for step in steps],
        "rewards/accuracies": [step.statistics["reward accuracy"] for step in steps],
    }
    log = trl_log(chat_model, records, tmp_path / "trl")
    for name, values in ours.items():
        expected = [step[name] for step in log]
        assert_matches(torch.tensor(values), torch.tensor(expected), name=name)
