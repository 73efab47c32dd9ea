"""From a log to the value that its author would rank by."""

import json
import math

import pytest

from agent.attempt.output import Output
from agent.attempt.watchdog import Watchdog, WatchdogLimits
from agent.metrics.parser import MAX_JSON_BYTES, MetricReader
from agent.metrics.points import ROWS_AT_FULL_RATE
from clustertool.model.plan import Metric
from clustertool.report.metrics import MetricsPreview
from clustertool.results.curves import AttemptRows
from clustertool.results.series import base_of, contenders, options_for, tier_among
from clustertool.results.summary import MetricSummary, last_values_of
from tests.support.metrics import points


def preview(log, name, size=1 << 16, **keys):
    rows = points(log, base_of(name), keys.get("pattern", ""), size)
    return MetricsPreview([AttemptRows(rows)], Metric(name, "maximize", **keys))


def own(log, name, **keys):
    return next((one for one in preview(log, name, **keys).records() if one["ranked"]), None)


def curve(log, name, **keys):
    record = own(log, name, **keys)
    return [point["value"] for point in record["points"]] if record else []


def lines(*texts):
    return "".join(f"{text}\n" for text in texts)


def tqdm(label, total, values, name="acc"):
    draws = (
        f"\r{label}{100 * n // total:3}%|██| {n}/{total} [00:01<00:01, 9.0it/s, {name}={value}]"
        for n, value in zip((0, total // 2, total, total), [*values, values[-1]], strict=True)
    )
    return "".join(draws) + "\n"


def written_back(total, values):
    """A bar that moves the cursor back to write its count."""
    draws = (
        f" [===>....]  Step: 9ms | Acc: {value}% (5/9)   " + "\b" * 30 + f" {n}/{total} "
        for n, value in zip((1, total), values, strict=True)
    )
    return "\r".join(draws) + "\n"


def coco(precision):
    row = " Average {:10} ({}) @[ IoU={:9} | area={:>6} | maxDets=100 ] = {:.3f}"
    return lines(
        row.format("Precision", "AP", "0.50:0.95", "all", precision),
        row.format("Precision", "AP", "0.50", "all", 0.5),
        row.format("Precision", "AP", "0.75", "all", 0.125),
        row.format("Precision", "AP", "0.50:0.95", "small", -1),
        row.format("Recall", "AR", "0.50:0.95", "all", 0.75),
    )


TASKS = lines(
    "|Tasks|Version|Filter|Metric| |Value| |Stderr|",
    "|---|--:|---|---|---|--:|---|--:|",
    "|sums|1|none|acc|↑|0.5|±|0.01|",
    "|    | |none|acc_norm|↑|0.75|±|N/A|",
)
TABLES = {
    "rows, with other lines between": (
        lines("epoch  loss  f1  time", "1  0.9  0.25  01:10", "Saved.", "2  0.8  0.5  01:09"),
        "f1",
        [0.25, 0.5],
    ),
    "single spaces": (lines("epoch loss f1", "1 0.9 0.25", "2 0.8 0.5"), "f1", [0.25, 0.5]),
    "tabs": (lines("step\tmean return", "1\t0.5", "2\t-3"), "mean return", [0.5, -3]),
    "commas": (lines("epoch,loss,f1", "1,0.9,0.25", "2,0.8,0.5"), "f1", [0.25, 0.5]),
    "names with spaces": (
        lines("E   LOSS A  LOSS B  F", "--  ------  ------  ---", " 0    1.00    2.00  0.5"),
        "LOSS B",
        [2],
    ),
    "colours": (
        lines("  epoch    valid_acc", "-------  -----------", "      1  \x1b[32m0.7500\x1b[0m"),
        "valid_acc",
        [0.75],
    ),
    "empty cells": (
        lines("epoch  loss   f1     dur", "1      0.90          2.0", "2      0.80   0.5    2.1"),
        "f1",
        [0.5],
    ),
    "a logger's prefix": (
        lines(*(f"2031-02-03 10:11:12,131 - INFO - {t}" for t in ("| a | f1 |", "| 1 | 0.5 |"))),
        "f1",
        [0.5],
    ),
    "a summary row, last": (
        lines("| Class | IoU |", "|---|---|", "| road | 90.5 |", "| mean | 60.5 |"),
        "IoU",
        [60.5],
    ),
    "a summary row, first": (
        lines("  Class   P  mAP", "  all  0.5  0.25", "  stop sign  0.9  0.75", "  cat  0.1  nan"),
        "mAP",
        [0.25],
    ),
    "a row for each split": (
        lines("split  loss  f1", "val    0.5  0.25", "test   0.4  0.5", "train  0.1  0.75"),
        "f1",
        [0.25],
    ),
    "a column for each split": (
        lines("| metric | val | train |", "| f1 | 0.25 | 0.75 |", "| loss | 1.5 | 0.5 |"),
        "f1",
        [0.25],
    ),
    "a spread": (lines("| run | f1 |", "| 1 | 0.5 ± 0.1 |"), "f1", [0.5]),
    "names and values": (
        lines("-----", "| optimizer | adam |", "| Return | 12 |", "| kind | a |", "| Len | 3 |"),
        "Len",
        [3],
    ),
    "a box with sections": (
        lines("| eval/  |   |", "|   reward | 2 |", "| train/ |   |", "|   reward | 9 |"),
        "reward",
        [2],
    ),
    "a section's name": (lines("| rollout/ |  |", "|   len | 2e+03 |"), "rollout/len", [2000]),
    "a drawn box": (
        lines("┏━━┳━━┓", "┃ Test metric ┃ DataLoader 0 ┃", "│ top 1 │ 0.5 │", "└──┴──┘"),
        "top 1",
        [0.5],
    ),
    "numbers that follow a table": (
        lines("epoch  loss  f1", "1  0.9  0.25", "Confusion matrix:", "7  1  2", "0  9  1"),
        "f1",
        [0.25],
    ),
    "scikit-learn's report": (
        lines(
            "           precision  f1-score  support",
            "",
            "        0       0.50      0.67        1",
            " accuracy                 0.60        5",
            "macro avg       0.50      0.49        5",
        ),
        "f1-score::macro-avg",
        [0.49],
    ),
    "rows with a mark": (
        lines("epoch  f1", "1   0.25 *", "2   0.125", "3   0.5  <- best"),
        "f1",
        [0.25, 0.125, 0.5],
    ),
    "a unit in the header": (lines("epoch  Val F1 (%)", "1      50.5"), "Val F1", [50.5]),
    "a summary row in bold": (
        lines("| class | AP |", "| a | 0.9 |", "| **Mean** | 0.5 |"),
        "AP",
        [0.5],
    ),
    "a summary row named for its column": (
        lines("class  IoU", "a   0.9", "mIoU   0.5"),
        "IoU",
        [0.5],
    ),
    "semicolons": (lines("epoch;loss;f1", "1;0.9;0.25", "2;0,8;0,5"), "f1", [0.25, 0.5]),
    "a mean above the folds": (lines("fold  f1", "mean  0.5", "1   0.25", "2   0.75"), "f1", [0.5]),
    "an index": (lines("   epoch   f1", "0      1  0.25", "1      2  0.5"), "f1", [0.25, 0.5]),
    "a mean by its own name": (
        lines("| class | n | recall | ap |", "| cat | 9 | 0.9 | 0.25 |", "| mAP | | | 0.5 |"),
        "mAP",
        [0.5],
    ),
    "a column of metrics": (TASKS, "acc_norm", [0.75]),
    "a task's second row": (
        TASKS + "|quiz|2|none|acc_norm|↑|0.1|±|0.1|\n",
        "acc_norm::sums",
        [0.75],
    ),
    "COCO": (2 * coco(0.25), "AP", [0.25] * 2),
    "COCO at one overlap": (coco(0.25), "AP50", [0.5]),
    "COCO's recall": (coco(0.25), "AR100", [0.75]),
    "COCO without small objects": (coco(0.25), "APs", []),
    "prose": (lines("The f1 follows", "1 2.5 3"), "f1", []),
}
METER = "{} [{}/20]  Time 0.1 (0.1)  {} {} ({})"
TRAINING = lines(*(METER.format("Epoch: [1]", n, "acc1:", 99.0, 90.0 + n) for n in (0, 9)))
TESTING = lines(*(METER.format("Test:", n, "acc1:", 95.0, v) for n, v in ((0, 95.0), (19, 61.5))))
BATCHES = {
    "the last mean of each pass": (2 * (TRAINING + TESTING), "acc1", [61.5, 61.5]),
    "a summary": (TRAINING + TESTING + lines("Took 2s", " * acc1 60.25"), "acc1", [60.25]),
    "another spelling": (2 * (TRAINING + TESTING + " * Acc@1 60.25\n"), "acc1", [60.25] * 2),
    "training's summary is not evaluation's": (
        TRAINING + TESTING + "Epoch 1: acc1: 98.5\n",
        "acc1",
        [61.5],
    ),
    "training alone": (TRAINING + TRAINING.replace("[1]", "[2]"), "acc1", [99, 99]),
    "each batch": (TRAINING + TESTING, "acc1::batches", [90, 99]),
    "steps without epochs": (
        lines(*(f"iter: {n} loss: 9.0 ({n}.5) time: 0.1 (0.1)" for n in (1, 2, 3))),
        "loss",
        [1.5, 2.5, 3.5],
    ),
    "a batch of several lines": (
        lines(*(f"Test: [{n}/2] Loss 0.1 (0.1)\nacc: 9.0 ({n}.5)" for n in (0, 1))),
        "acc",
        [1.5],
    ),
    "iterations of an epoch": ("Epoch 1 iter 9 acc 80.5 (66.5)\n", "acc", [66.5]),
    "batches that give no total": (
        lines("Epoch 1 batch 10 acc: 0.9", "Epoch 1 done, acc: 0.5"),
        "acc",
        [0.5],
    ),
    **{
        f"meters counted as {count}": (
            lines(*(f"Val {count.format(n)} Loss 0.5 (0.6) acc 9.0 ({n}.5)" for n in (7, 8))),
            "acc",
            [8.5],
        )
        for count in ("iter {}/9", "[{}]")
    },
    "a mean that says so": ("loss: 9.0 (avg: 1.5)\n", "loss", [1.5]),
    "a mean in square brackets": ("Test: [9/9] acc 55.0 [73.5]\n", "acc", [73.5]),
    "an average that closes them": (
        lines("Epoch 1 [1/2] loss: 9.0", "Epoch 1 [2/2] loss: 8.0", "Average loss: 8.5"),
        "loss",
        [8.5],
    ),
    "a deviation": ("Test reward: 80.5 (2.5)\n", "reward", [80.5]),
    "a deviation by fold": ("Fold 2/5 acc: 80.5 (2.5)\n", "acc", [80.5]),
    "the best so far": (lines("Epoch [3/9] acc: 0.5 (0.75) time: 3.0"), "acc", [0.5]),
    "batches without means": (
        lines("Epoch 1 [1/2] loss: 9.0", "Epoch 1 [2/2] loss: 8.0", "Epoch 1 loss: 8.5"),
        "loss",
        [8.5],
    ),
    "evaluations that count the run's steps": (
        lines(*(f"step {n}/9 loss: 1.0\nEval step {n}/9 loss: {n}.5" for n in (1, 2, 3))),
        "loss",
        [1.5, 2.5, 3.5],
    ),
    "and with no training lines": (
        lines(*(f"Eval [{n}/9] loss: {n}.5" for n in (1, 2, 3))),
        "loss",
        [1.5, 2.5, 3.5],
    ),
}
ECHO = '\r{"_from": "wandb.log", "step": 1, "acc": 0.75}\n'
SUMMARY = lines("wandb: Run summary:", "wandb:    acc 0.8", "wandb:   peak 0.5")
SPLITS = {
    "test, not training": (
        2 * lines("Test set: acc: 0.5", "Train set: acc: 0.9"),
        "acc",
        [0.5] * 2,
    ),
    "validation before test": (lines("[dev] acc=0.5", "[test] acc=0.75"), "acc", [0.5]),
    "any can be chosen": (lines("[dev] acc=0.5", "[test] acc=0.75"), "acc::test", [0.75]),
    "the unlabelled too": (lines("acc=0.9", "[test] acc=0.75"), "acc::plain", [0.9]),
    "one line": ("val loss: 0.5, acc: 0.25, train loss: 0.1, acc: 0.9\n", "acc", [0.25]),
    "by another name": (lines("val_loss: 1 acc: 0.5", "train_loss: 1 acc: 0.9"), "acc", [0.5]),
    "but not by its twin": (lines("loss=3", "val_loss=9 loss=2", "loss=1"), "loss", [3, 2, 1]),
    "nor by a setting": (lines("test_size=9 loss=3", "loss=2"), "loss", [3, 2]),
    "nor by a file": (lines("(test.py 3) loss=3", "runs/test/a loss=2"), "loss", [3, 2]),
    "a word that comes after": (lines("acc: 0.5 (val)", "acc: 0.9 (train)"), "acc", [0.5]),
    "one after each": ("acc: 0.9 (train), acc: 0.5 (val)\n", "acc", [0.5]),
    "one after each number": ("acc: 0.9 (train) 0.5 (val)\n", "acc", [0.5]),
    "one before each number": (
        lines("acc train: 0.9 val: 0.5", "acc: val=0.25, train=0.9"),
        "acc",
        [0.5, 0.25],
    ),
    "a field among others": (
        lines("acc=0.5 split=val n=1", "acc=0.9 split=train n=1"),
        "acc",
        [0.5],
    ),
    "an event in JSON": (lines('{"event": "val_end", "acc": 0.5}', '{"acc": 0.9}'), "acc", [0.5]),
    "a logger's name": ("INFO:config:epoch 1 acc: 0.5\n", "acc", [0.5]),
    "a logger's name under a heading": (
        lines(*(f"INFO:train:{text}" for text in ("Validation:", "  acc: 0.5", "step 1 acc: 0.9"))),
        "acc",
        [0.5],
    ),
    "after training": (lines("acc: 0.25", "After training, acc: 0.5"), "acc", [0.25, 0.5]),
    "one check before training": (
        lines("Sanity val loss: 9.0", "loss=3", "loss=2", "loss=1"),
        "loss",
        [3, 2, 1],
    ),
    "one test after it": (lines("loss=3", "loss=2", "loss=1", "test loss: 9.0"), "loss", [9]),
    "numbered classes": (lines("acc: 0.5", "class 0 acc: 0.1", "class 1 acc: 0.9"), "acc", [0.5]),
    "folds": (lines("Fold 1 acc: 0.1", "Fold 2 acc: 0.9", "Mean acc: 0.5"), "acc", [0.5]),
    "all the values of a fold": (
        lines("Fold 1 loss: 2.0, acc: 0.1", "Fold 2 loss: 1.0, acc: 0.9", "Mean acc: 0.5"),
        "acc",
        [0.5],
    ),
    **{
        f"the steps of a forecast, by {name}": (
            lines("All Steps RMSE = 5.0, MAE = 5.0")
            + lines(*(f"Step {n} RMSE = {n}.0, MAE = {n}.0" for n in (1, 2, 3))),
            name,
            [5],
        )
        for name in ("RMSE", "MAE")
    },
    "training that goes on after a forecast's steps": (
        lines("All steps loss: 5.0", "Step 1 loss: 4.0", "Step 2 loss: 6.0", "Step 1 loss: 3.0"),
        "loss",
        [5, 3],
    ),
    "steps after a remark on all steps": (
        lines("Logging all steps", "Step 1 loss: 4.0", "Step 2 loss: 3.0"),
        "loss",
        [4, 3],
    ),
    "all the values of a class": (
        lines("IoU: 0.5", "class cat   weight: 0.3, IoU: 0.1", "class dog   weight: 0.7, IoU: 0.9"),
        "IoU",
        [0.5],
    ),
    **{
        f"the mean of {one}": (
            lines(*(f"{one.format(n)} acc: 0.{n}" for n in (1, 9)), "Average acc: 0.5"),
            "acc",
            [0.5],
        )
        for one in ("Run 0{}:", "Seed {} |", "Client {},", "Fold {}/9, Epoch 3,", "* class [{}]")
    },
    "the mean of evaluations": (
        lines("Run 1: Test acc: 0.1", "Run 2: Test acc: 0.9", "Mean Test acc: 0.5"),
        "Test acc",
        [0.5],
    ),
    "an only fold": (
        lines("Epoch 1 train: acc: 0.9", "Fold 0 Epoch 1 valid: acc: 0.5"),
        "acc",
        [0.5],
    ),
    "a short word for validation": (
        "Train Loss: 0.25 Vali Loss: 0.5 Test Loss: 0.75\n",
        "Loss",
        [0.5],
    ),
    "a heading that ends in its split": (
        lines("net-1: scores on valid set:", "hit: 0.5", "net-1: scores on test set:", "hit: 0.9"),
        "hit",
        [0.5],
    ),
    "a value that two rules find": ("valid loss: 1.0, valid WER: 0.5\n", "WER", [0.5]),
    "two words in brackets": (
        lines("DEV : loss 1.0 - f1 (micro avg)  0.5", "TEST : loss 1.0 - f1 (micro avg)  0.9"),
        "f1",
        [0.5],
    ),
    "numbered classes under a heading": (
        lines("Val metrics:", "  Class 1: P=0.1 F=0.1", "  Class 2: P=0.9 F=0.9", "  All: F=0.5"),
        "F",
        [0.5],
    ),
    "but not one with a word": ("class 0 acc: 0.1, overall acc: 0.5\n", "acc", [0.5]),
    "training's mean, beside its batches": (
        lines("Epoch 1 - Batch loss: 0.1", "Epoch 1 - Average Train Loss: 0.5"),
        "loss",
        [0.5],
    ),
    "a sentence as a heading": (
        lines(
            "[Main] Running inference on the val set...",
            "[Scores] acc=0.5",
            "Now scoring the last weights on test data (500 rows)",
            "[Scores] acc=0.9",
        ),
        "acc",
        [0.5],
    ),
    "a tag before a heading": (
        lines("[Main] Validation:", "acc=0.5", "[Main] Test:", "acc=0.9"),
        "acc",
        [0.5],
    ),
    "a sentence that announces nothing": (
        lines("Finished evaluating on the test set", "loss: 3.0", "loss: 2.0"),
        "loss",
        [3, 2],
    ),
    "a mean among extremes": ("mean r: 0.5, std r: 0.2, max r: 0.9, min r: 0.1\n", "r", [0.5]),
    "a field": (lines("split=val acc=0.5", "split=train acc=0.9"), "acc", [0.5]),
    "a field in JSON": (
        lines('{"mode": "val", "acc": 0.5}', '{"mode": "train", "acc": 0.9}'),
        "acc",
        [0.5],
    ),
    "a heading": (
        2 * lines("**** Eval results ****", "  loss = 1.5", "  acc = 0.5", "step 9 acc = 0.9"),
        "acc",
        [0.5, 0.5],
    ),
    "two headings": (
        lines("evaluate:dev", "acc: 0.5; f1: 0.1", "evaluate:test", "acc: 0.75; f1: 0.2"),
        "acc",
        [0.5],
    ),
    "blank lines under a heading": (
        lines("evaluate:dev", "tokens: 9", "", "acc: 0.5", "", "evaluate:test", "acc: 0.75"),
        "acc",
        [0.5],
    ),
    "wandb.log, alone": (ECHO, "acc", [0.75]),
    "wandb.log, beside any other": (ECHO + "Train: acc: 0.5\n", "acc", [0.5]),
    "wandb.log, beside W&B's closing summary": (ECHO + SUMMARY, "acc", [0.75]),
    "what only that summary has": (ECHO + SUMMARY, "peak", [0.5]),
    "a mean alone": ("Average PSNR: 30.5\n", "PSNR", [30.5]),
    "a best alone": (lines("Train mIoU: 0.9", "Best mIoU: 0.5"), "mIoU", [0.5]),
    "no heading": (lines("Loading the test set", "loss: 3.0", "loss: 2.0"), "loss", [3, 2]),
    "a heading with nothing under it": (
        lines("Evaluating...", "step 1 loss: 3.0", "step 2 loss: 2.0"),
        "loss",
        [3, 2],
    ),
    "a split before the name": (lines("Val Loss: 0.5", "iter 9: loss 0.1"), "loss", [0.5]),
    "two bars": (
        2 * (tqdm("", 40, [1, 50, 99]) + tqdm("", 10, [100, 80, 70])),
        "acc",
        [70, 70],
    ),
    "two bars that name the epoch": (
        "".join(
            tqdm(f"Epoch {n}: ", 40, [1, 2, 99]) + tqdm(f"Epoch {n}: ", 10, [99, 9, n])
            for n in (1, 2)
        ),
        "acc",
        [1, 2],
    ),
    "two bars that write back": (
        "".join(
            f"Epoch: {n}\n" + written_back(40, [9, 99]) + written_back(8, [99, n]) for n in (1, 2)
        ),
        "Acc",
        [1, 2],
    ),
    "a bar that is a little shorter": (
        "Epoch 1\n" + tqdm("", 40, [1, 2, 99]) + tqdm("", 39, [9, 8, 7]),
        "acc",
        [7],
    ),
    "a summary after two bars": (
        tqdm("", 40, [1, 2, 90]) + tqdm("", 10, [9, 8, 50]) + "Epoch 1 acc: 72\n",
        "acc",
        [72],
    ),
    "training's summary after two bars": (
        tqdm("", 40, [1, 2, 90]) + tqdm("", 10, [9, 8, 50]) + "Epoch 1 acc: 89.9\n",
        "acc",
        [50],
    ),
    **{
        f"{held_out} and {trained}": (
            lines(f"{held_out}: epoch 1 acc: 0.5", f"{trained}: epoch 1 acc: 0.9"),
            "acc",
            [0.5],
        )
        for held_out, trained in [
            ("tst", "trn"),
            ("val_step", "train_step"),
            ("Evaluator", "Trainer"),
            ("-val-", "-train-"),
            ("验证", "训练"),
        ]
    },
    "a flag in JSON": (
        lines('{"train": false, "acc": 0.5}', '{"train": true, "acc": 0.9}'),
        "acc",
        [0.5],
    ),
    "two splits and two numbers": (
        lines("train/val acc: 0.9/0.5", "acc (val/train): 0.25 / 0.9"),
        "acc",
        [0.5, 0.25],
    ),
    "headings with a count": (
        lines("Validating on 50 images", "acc: 0.5", "Testing on 50 images", "acc: 0.9"),
        "acc",
        [0.5],
    ),
    "a new best that is this epoch's": (
        lines("Epoch 1 f1: 0.25", "New best! Epoch 2 f1: 0.5", "Best epoch 1 f1: 0.9"),
        "f1",
        [0.25, 0.5],
    ),
    "a checkpoint's value": (lines("f1: 0.5", "Loaded checkpoint a.pt (f1: 0.9)"), "f1", [0.5]),
    "a result among parameters": ("Run finished with params: lr=0.1, f1=0.5\n", "f1", [0.5]),
    "a config's result": ("Best config f1: 0.5\n", "f1", [0.5]),
    "a result after the settings": ("Running with lr=0.1 -> f1=0.5\n", "f1", [0.5]),
    "labelled bars": (
        tqdm("valid: ", 40, [9, 8, 7]) + tqdm("train: ", 10, [1, 2, 3]),
        "acc",
        [9, 8, 7],
    ),
    "the best so far": (lines("accuracy: 50.0%", "Max accuracy: 90.00%"), "accuracy", [50]),
    "the best, as a dict": (lines("f1=0.5", "Best: {'f1': 0.9}"), "f1", [0.5]),
    "a bracket ends the best": (lines("f1=0.25", "(best loss: 1.0) f1=0.5"), "f1", [0.25, 0.5]),
    "the best alone": ("New best! f1: 0.5\n", "f1", [0.5]),
    "words of prose": (
        lines("f1=1", "Epoch 2 improved f1=2", "After 3 seconds f1=3", "Training done, f1=4"),
        "f1",
        [1, 2, 3, 4],
    ),
    "numbered sets": ("[1] training's l2: 0.5 valid_1's l2: 0.75\n", "l2", [0.75]),
    "the plain name": (lines("F1 0.5", "macro F1 0.9"), "F1", [0.5]),
    "a word of its own": (lines("F1 0.5", "macro F1 0.9"), "F1::macro", [0.9]),
    "classes": (lines("acc: 9.0; F: 0.5", "        LOC: acc: 1.0; F: 0.9"), "F", [0.5]),
}
FORMS = {
    "one element": (
        lines("r=[18.]", "r=[[ -0.5]]", "r=array([2.])", "r=[7]"),
        "r",
        [18, -0.5, 2, 7],
    ),
    "other libraries' scalars": (
        lines(
            "r=DeviceArray(0.5, dtype=float32)",
            "r=[tensor(1.5)]",
            "{'r': <tf.Tensor: shape=(), dtype=float32, numpy=2.5>}",
        ),
        "r",
        [0.5, 1.5, 2.5],
    ),
    "a word that says which": ("F1 mean: 0.5, F1 std: 0.1\n", "F1", [0.5]),
    "a word in brackets": ("F1 (macro): 0.5\n", "F1", [0.5]),
    "arrows and percentages": (lines("acc -> 50.5", "The acc is 73%"), "acc", [50.5, 73]),
    "tuples": (lines("r=(0.5,)", "{'r': (1.5,)}", "('r', 2.5)", "r=(7,)"), "r", [0.5, 1.5, 2.5]),
    "two elements": ("r=[1.5 2.5] r=[1.5, 2.5]\n", "r", []),
    "one element in a dict": (lines('{"r": [0.5]}', "{'r': array([1.5])}"), "r", [0.5, 1.5]),
    "an OrderedDict": (
        lines("OrderedDict([('a', 1), ('top 1', 0.5)])", "OrderedDict({'top 1': tensor(0.75)})"),
        "top 1",
        [0.5, 0.75],
    ),
    "a word after the name": (
        lines("lm loss value: 5.0 | lm loss PPL: 148.4", "lm loss is 4.5", "lm loss scale: 9.0"),
        "lm loss",
        [5, 4.5],
    ),
    "a phrase after it": (
        lines("Accuracy on the 500 test images: 81 %", "Accuracy of plane : 50 %"),
        "Accuracy",
        [81],
    ),
    "a unit that has no other sizes": (
        lines("PSNR : 30.5dB", "PSNR 31.25dB"),
        "PSNR",
        [30.5, 31.25],
    ),
    "a wrapped line": (lines("a: 1.0 val/best:", " " * 40 + "0.5 b: 2.0"), "val/best", [0.5]),
}
NO_REPORTS = {
    "a traceback": 'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    f1 = 9.0\n'
    "    ^^\nValueError: f1=9.0 is too good",
    "a rank's traceback": '[rank1]:   File "a.py", line 3, in f\n[rank1]:     f1 = 9.0',
    "a boxed traceback": "╭── Traceback (most recent call last) ──╮\n│ ❱ 3 │ f1 = 9.0 │\n╰──╯",
    "a notebook's traceback": "Cell In[3], line 2\n      1 f1 = 9.0\n----> 2 g(f1=9.0)\n",
    "a group's traceback": '  |   File "a.py", line 3, in f\n  |     f1 = 9.0\n  | OSError: f1=9',
    "a traceback behind any prefix": 'n1 0:   File "a.py", line 3, in f\nn1 0:     f1 = 9.0\n'
    "n1 0: OSError: f1=9.0",
    "an error of any name": 'Traceback (most recent call last):\n  File "a.py", line 3, in f\n'
    "    g()\nlib.GaveUp: f1=9.0",
    "an error of several lines": '  File "a.py", line 3, in f\n    g()\nOSError: no\n'
    "  got f1=9.0\nf1=9.0 is too good",
    "what it runs with": "Starting run with lr=0.1 f1=9.0",
    "a name that comes twice": "Namespace(a=A(f1=8.0), b=B(f1=9.0))",
    "a tag": "[config] lr=0.1 f1=9.0",
    "a first word": "Settings lr=0.1 f1=9.0",
    "a command by its name": "command: ./fit f1=9.0",
    "W&B's agent": "wandb: \tf1: 9.0",
    "a tree": "CONFIG\n├── test\n│   └── f1: 9.0\n└── model\n    └── f1: 9.0",
    "a dict under a heading": "Config:\n{'f1': 9.0, 'n': 1,\n 'a': {'f1': 9.0}}",
    "Hydra's overrides": "Error executing job with overrides: ['lr=0.1', 'f1=9.0']",
    "a list of arguments": "Command line arguments:\n  f1: 9.0",
    "a warning's source": "/a/b.py:12: UserWarning: slow\n  g(f1=9.0)",
    "a Namespace": "Namespace(layers=[1, 2], t=tensor(0.5), f1=9.0)",
    "a dict of settings": "INFO config: {'lr': 0.1, 'f1': 9.0}",
    "a line of settings": "Hyperparameters: lr=0.1, f1=9.0",
    "a command": "+ python train.py lr=0.1 f1=9.0",
    "an indented list": "Config:\n  lr: 0.1\n  test:\n    f1: 9.0\n  epoch: 3",
    "a list between rules": "----- Options -----\nlr: 0.1\nname: a\nf1: 9.0\n----- End -----",
    "a call": "TrainingArguments(\nlr=0.1,\nf1=9.0,\n)",
    "indented JSON": 'args: {\n  "lr": 0.1,\n  "f1": 9.0\n}',
    "a table": "| Parameter | Value |\n|---|---|\n| optimizer | adam |\n| f1 | 9.0 |",
}
CASES = {
    f"{kind}: {name}": case
    for kind, cases in {"table": TABLES, "batches": BATCHES, "split": SPLITS, "form": FORMS}.items()
    for name, case in cases.items()
}


@pytest.mark.parametrize(("log", "name", "values"), CASES.values(), ids=CASES)
def test_the_series_that_ranks(log, name, values):
    assert curve(log, name) == values
    assert curve(log, name, size=1) == values
    assert curve("chatter\n" * 200 + log, name) == values  # a flood, which is skimmed
    if values:
        assert own(log, name, rank_by="best")["ranked"]["value"] == max(values)


@pytest.mark.parametrize("text", NO_REPORTS.values(), ids=NO_REPORTS)
def test_quoted_source_and_settings_are_no_reports(text):
    assert curve(f"{text}\n", "f1") == []
    assert curve(f"f1=0.25\n{text}\nf1=0.5\n", "f1") == [0.25, 0.5]


def test_what_looks_like_an_echo_of_the_settings_can_still_be_chosen():
    log = "config: lr=0.1 f1=0.5\n"
    assert "f1::settings" in preview(log, "f1").warnings()[0]
    assert curve(log, "f1::settings") == [0.5]


@pytest.mark.parametrize(
    ("log", "name", "candidates"),
    [
        ("Top-1 accuracy: 0.5, Top-5 accuracy: 0.9\n", "accuracy", {"top-1": 0.5, "top-5": 0.9}),
        ("Epoch 1,top 1 acc: 0.5\nEpoch 1,top 5 acc: 0.9\n", "acc", {"top-1": 0.5, "top-5": 0.9}),
        ("n=1,micro f1: 0.5\nn=1,macro f1: 0.9\n", "f1", {"micro": 0.5, "macro": 0.9}),
        ("Fold 1 acc: 0.5\nFold 2 acc: 0.9\n", "acc", {"fold-1": 0.5, "fold-2": 0.9}),
        ("Task 1 acc: 0.5\nTask 2 acc: 0.9\n", "acc", {"task-1": 0.5, "task-2": 0.9}),
        ("acc  : 0.5 / 0.9\n", "acc", {"plain": 0.5, "second": 0.9}),
        ("acc: 0.5 | acc: 0.9\n", "acc", {"plain": 0.5, "second": 0.9}),
        ("[3/10] acc: 0.5 (0.9)\n", "acc", {"plain": 0.5, "brackets": 0.9}),
        ("Test [1/9] acc 71.5 (1.5)\n", "acc", {"test": 71.5, "test/brackets": 1.5}),
        ("Test: acc: 0.5\nTest (EMA): acc: 0.9\n", "acc", {"test": 0.5, "test/ema": 0.9}),
        (TRAINING + TESTING.partition("\n")[0] + "\n", "acc1", {"test/partial": 95, "means": 99}),
        ("Validation: acc: 0.5\nDev: acc: 0.9\n", "acc", {"val": 0.5, "dev": 0.9}),
        ("step 90 Test: acc 71.5 (1.5) time 3\n", "acc", {"test": 71.5, "test/brackets": 1.5}),
        (TASKS + "|quiz|2|none|acc|↑|0.9|±|0.1|\n", "acc", {"sums": 0.5, "quiz": 0.9}),
        (
            f"IoU metric: bbox\n{coco(0.375)}IoU metric: segm\n{coco(0.25)}",
            "AP",
            {"bbox": 0.375, "segm": 0.25},
        ),
        ("Train: acc: 0.9\nmodel acc: 0.5\n", "acc", {"train": 0.9, "model": 0.5}),
        ("| class | AP |\n| cat | 0.5 |\n| dog | 0.9 |\n", "AP", {"cat": 0.5, "dog": 0.9}),
        (
            tqdm("", 40, [1, 2, 3]) + tqdm("", 10, [1, 2, 4]) + tqdm("", 20, [1, 2, 5]),
            "acc",
            {"eval": 4, "eval/second": 5},
        ),
        (
            "Epoch 1\n" + tqdm("", 40, [3, 3, 3]) + tqdm("", 40, [4, 4, 4]),
            "acc",
            {"second": 4},
        ),
    ],
)
def test_where_nothing_tells_which_series_is_meant_none_ranks_until_one_is_chosen(
    log, name, candidates
):
    assert own(log, name) is None
    (warning,) = preview(log, name).warnings()
    for label, value in candidates.items():
        assert f"`{name}::{label}` ({value})" in warning
        assert curve(log, f"{name}::{label}")[-1] == value


def test_a_trial_that_is_still_in_its_first_fold_does_not_choose_the_series():
    logs = ("Fold 1 acc: 0.1\n", lines("Fold 1 acc: 0.1", "Fold 2 acc: 0.9", "Mean acc: 0.5"))
    early, done = (options_for("acc", MetricSummary.of(points(log, "acc")).found()) for log in logs)
    tier = tier_among([early, done])
    assert (contenders(early, tier), contenders(done, tier)) == ([], ["Mean acc"])


def test_a_count_for_each_epoch_and_a_place_in_the_source_are_no_values():
    log = lines("[INFO|fit.py:12] >> Steps per epoch = 61", "[INFO|fit.py:90] >> acc = 0.5")
    assert last_values_of([MetricSummary.of(points(log, "acc"))]) == {"acc": 0.5}


def test_a_batch_that_takes_two_lines_keeps_its_pass_in_a_flood():
    batch = "Test: [{}/20]  Time 0.1 (0.1)  Loss 1.0 (1.0)\nacc 99.0 ({})\n"
    passes = "".join(batch.format(n, f"{epoch}.5") for epoch in range(10, 50) for n in (10, 19))
    other = lines(*(f"step={n}" for n in range(2 * ROWS_AT_FULL_RATE)))
    assert curve(other + passes, "acc") == [epoch + 0.5 for epoch in range(10, 50)]


def test_a_pattern_alone_says_what_counts():
    log = lines("Train: acc: 0.9", "Test: acc: 0.5", "epoch  acc", "1      0.25")
    assert curve(log, "acc", pattern=r"Train: acc: (\S+)") == [0.9]
    assert curve(log, "acc", pattern=r"^1 +(\S+)") == [0.25]


def test_a_flood_of_training_lines_costs_evaluation_no_point():
    batches = lines(*(f"Train: acc: {n}.5" for n in range(ROWS_AT_FULL_RATE // 4)))
    log = "".join(f"{batches}Val: acc: {n}.0\n" for n in range(6))
    assert curve(log, "acc") == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("reports", "is_void"),
    [
        ("1 2 null", False),
        ("1 2 null null", True),
        ("null null 1 null null", False),
        ("1 null null 2 null null", False),
        ("1 null null 2 null null null", True),
        ("1 null null null 2", False),
        ("1 " + "null " * 150 + "2 " + "null " * 150, False),
        ("1 " * 150 + "null null", True),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("form", ['{{"step": 1, "f1": {}}}', '{{"f1": {}}}', "step=1 f1={}"])
@pytest.mark.parametrize("rank_by", ["last", "best"])
def test_closing_nulls_void_a_value_if_they_outlast_every_earlier_run(
    reports, is_void, form, rank_by
):
    log = lines(*map(form.format, reports.split()))
    assert math.isnan(own(log, "f1", rank_by=rank_by)["ranked"]["value"]) == is_void


@pytest.mark.parametrize("form", ['{{"split": "{}", "f1": {}}}', "{}: f1={}", "{} f1: {}"])
@pytest.mark.parametrize("size", [1, 1 << 16])
def test_nulls_void_only_their_own_split(form, size):
    def ranked(*reports):
        log = "chatter\n" * 200 + lines(*(form.format(*report.split()) for report in reports))
        return own(log, "f1", size=size)["ranked"]["value"]

    assert ranked("val 0.5", "train null", "train null") == 0.5
    assert ranked("val null", "val null", "val 0.5", "val null", "val null") == 0.5
    assert math.isnan(ranked("val 0.5", *2 * ("train 0.9", "val null"), "train 0.9"))


@pytest.mark.parametrize("null", ["None", "N/A"])
@pytest.mark.parametrize("form", ["epoch {} f1: {}", "{}      {}"])
@pytest.mark.parametrize("before", ["", "chatter\n" * 200], ids=["alone", "in a flood"])
def test_other_ways_to_print_a_null_leave_no_old_value(null, form, before):
    def ranked(*values):
        rows = (form.format(*row) for row in enumerate(values))
        return own(before + lines("epoch  f1", *rows), "f1")["ranked"]["value"]

    assert math.isnan(ranked(0.9, null, null))
    assert ranked(null, null, 0.5, null, null) == 0.5


def test_a_null_stands_for_all_that_was_inside_it():
    log = lines('{"eval": {"f1": 0.9}}', '{"eval": null}', '{"eval": null}')
    assert math.isnan(own(log, "eval.f1")["ranked"]["value"])


def test_a_long_line_that_is_not_just_json_leaves_no_old_value():
    report = {"p": [0.5] * 100_000, "f1": 0.25}
    assert curve(f"f1=0.9\n{json.dumps(report)} in 3s\n", "f1") == [0.9, 0.25]
    assert math.isnan(own(f"f1=0.9\n{report}\n", "f1")["ranked"]["value"])


def test_a_line_of_json_is_read_up_to_its_limit_and_past_it_leaves_no_old_value():
    def line(size, value):
        return "INFO " + json.dumps({"text": "x" * size, "f1": value}) + "\n"

    log = '{"f1": 0.9}\n' + line(20_000, 0.75) + line(MAX_JSON_BYTES - 100, 0.5) + "f1=0.25\n"
    assert curve(log, "f1") == [0.9, 0.75, 0.5, 0.25]
    too_long = json.dumps({"f1": 0.1, "text": "x" * MAX_JSON_BYTES}) + "\n"
    assert math.isnan(own("f1=0.9\n" + too_long, "f1")["ranked"]["value"])


def test_values_that_were_held_back_keep_their_own_epoch():
    log = TRAINING + TESTING + TRAINING.replace("[1]", "[2]") + "f1=0.5\n"
    summary = MetricSummary.of(points(log, "acc1"))
    assert [summary.reading(Metric(name)).at for name in ("acc1", "f1")] == [
        {"epoch": 1},
        {"epoch": 2},
    ]


@pytest.mark.parametrize("form", ["Train: {} [ 4/6 ( 83%)]", "Train: [{}/9][4/6]"])
def test_an_epoch_that_only_the_batches_count_dates_each_evaluation(form):
    log = "".join(f"{form.format(n)} Loss: 1.5 (1.7)\n{TESTING}" for n in (3, 4))
    record = own("Loaded checkpoint (epoch 2)\n" + log, "acc1")
    assert [point["epoch"] for point in record["points"]] == [3, 4]


def test_classes_without_a_value_are_no_divergence(tmp_path):
    printed = tmp_path / "printed"
    printed.write_text(
        lines("| class | AP |", "| all | 0.5 |", *(f"| c{n} | nan |" for n in range(5)))
    )
    watchdog = Watchdog(WatchdogLimits(), "AP", 0)
    with printed.open() as source:
        Output(tmp_path / "log", [], MetricReader("AP"), watchdog).drain(source.fileno())
    assert watchdog.verdict(0) is None


@pytest.mark.parametrize("form", ["acc={}", "[val] acc: {}", '{{"acc": {}}}'])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_line_that_several_ranks_print_at_once_is_read(form, ranks):
    log = lines(form.format(0.5), form.format(0.6) * ranks, *[""] * (ranks - 1))
    assert curve(log, "acc") == [0.5, 0.6]


@pytest.mark.parametrize("mark", ["[rank{}]:", "[Rank {}/3]", "Rank {} |", "INFO [GPU{}]"])
def test_of_ranks_that_print_the_same_line_the_first_counts(mark):
    reports = [(0, 0.5), (1, 0.875), (2, 0.25), (2, 0.9), (0, 0.625), (1, 0.1)]
    log = lines(*(f"{mark.format(rank)} val_acc: {value}" for rank, value in reports))
    assert curve(log, "val_acc") == curve(log, "val_acc", size=1) == [0.5, 0.625]
    assert curve("chatter\n" * 200 + log, "val_acc") == [0.5, 0.625]
    assert len(curve(log, "val_acc", pattern=r"val_acc: (\S+)")) == len(reports)


@pytest.mark.parametrize(
    "log",
    [
        lines("[rank0]: loss=0.1", "[rank3]: acc=0.25", "[rank3]: acc=0.5"),
        lines("[rank 4] acc=0.25", "[rank 8] acc=0.5"),
        lines("lora rank=0, acc=0.25", "lora rank=8, acc=0.5"),
    ],
)
def test_a_line_that_rank_0_does_not_print_counts(log):
    assert curve(log, "acc") == [0.25, 0.5]
