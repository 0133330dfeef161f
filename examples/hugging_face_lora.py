"""Fine-tunes a pretrained MiniLM with LoRA: psctl run hugging_face_lora.py [SEED]

It learns which of four standard packages a docstring is from. It needs peft, and downloads the model's 90 MB once.
"""

import ast
import random
import sys
import sysconfig
from pathlib import Path

import transformers
from peft import LoraConfig, get_peft_model

from psserver.transformers import Trainer  # in place of transformers.Trainer

MODEL, PACKAGES = "sentence-transformers/all-MiniLM-L6-v2", ("asyncio", "email", "logging", "unittest")
transformers.set_seed(seed := int(sys.argv[1]) if sys.argv[1:] else 0)
tokenizer, rows = transformers.AutoTokenizer.from_pretrained(MODEL), []
for label, package in enumerate(PACKAGES):
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        nodes = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
        for text in filter(None, map(ast.get_docstring, nodes)):
            rows.append({**tokenizer(text, truncation=True, max_length=16), "labels": label})
random.Random(0).shuffle(rows)

base = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(PACKAGES))
arguments = transformers.TrainingArguments(
    "adapters",
    num_train_epochs=5,
    learning_rate=0.005,
    per_device_eval_batch_size=100,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    metric_for_best_model="accuracy",
    disable_tqdm=True,
    seed=seed,
)
trainer = Trainer(
    get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])),
    arguments,
    train_dataset=rows[300:],
    eval_dataset=rows[:300],
    processing_class=tokenizer,
    compute_metrics=lambda given: {"accuracy": (given.predictions.argmax(1) == given.label_ids).mean()},
)
trainer.train()
trainer.save_model("adapters/best")
print(f"accuracy {trainer.evaluate()['eval_accuracy']:.4f}")
