"""`TransformersCallback` on tiny transformers models, against plain torch."""

import math
import sys
import warnings
from functools import cache, partial
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.interpret import ClassificationInterpretation, Interpretation
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, Perplexity, RocAuc, accuracy, mse
from fastai.optimizer import Adam
from fastcore.imports import noop
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from fastbatch import (
    DDPCallback,
    LossWeightCallback,
    MicroBatchCallback,
    ResumeCallback,
    ShapeLogCallback,
    TransformersCallback,
    dls_from_dsets,
)
from fastbatch.callback.transformers.model_loss import ModelLoss
from tests.helpers.dividing import ddp
from tests.helpers.hugging_face import BS, TASKS, bert, gpt2, plain_fit, tokenizer
from tests.helpers.processes import on_ranks, run_python
from tests.helpers.support import CpuPrecision, assert_close, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastbatch")
SEQUENCES, TOKENS, CAUSAL, MASKED = (
    TASKS[name] for name in ("sequence classification", "token classification", "causal", "masked")
)


def micro_batches(size):
    return [MicroBatchCallback(size)] if size else []


def fitted(learn, epochs=1):
    """Return the weights and the validation loss after a fit."""
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)
    return weights(learn), learn.final_record[1]


@cache
def by_plain_torch():
    return {name: plain_fit(task.model(), task.dls()) for name, task in TASKS.items()}


def fit_all(make_cbs):
    return {name: fitted(task.learner(*make_cbs())) for name, task in TASKS.items()}


# The update


@pytest.mark.parametrize("micro_bs", [None, 1, 3])
def test_one_process_trains_as_plain_torch(micro_bs):
    assert_close(fit_all(lambda: micro_batches(micro_bs)), by_plain_torch(), 1e-5)


@pytest.mark.parametrize(("nprocs", "micro_bs"), [(2, 3), (3, None)])
def test_ranks_train_as_plain_torch(nprocs, micro_bs):
    results = on_ranks(lambda: fit_all(lambda: [ddp(), *micro_batches(micro_bs)]), nprocs)
    assert_close(results, [by_plain_torch()] * nprocs, 1e-5)


def test_a_slice_of_one_row_is_padded_as_in_the_global_batch():
    task = TASKS["padded on the left"]
    expected = plain_fit(task.model(), task.dls(bs=2))
    assert_close(on_ranks(lambda: fitted(task.learner(ddp(), dls=task.dls(bs=2))), 2), [expected] * 2, 1e-5)


def test_several_labels_are_decoded_before_any_batch_had_labels():
    model = bert(hf.BertForSequenceClassification, num_labels=3, problem_type="multi_label_classification")
    decoded, _, logits = TASKS["several labels"].learner(model=model).predict({"input_ids": [3, 4, 5]})
    assert decoded.tolist() == (logits > 0).tolist()


def test_a_metric_of_scikit_learn_takes_a_bfloat16_model():
    learn = SEQUENCES.learner(model=SEQUENCES.model().bfloat16(), metrics=RocAuc())
    logits, labels = learn.get_preds()
    expected = roc_auc_score(labels, logits.float().softmax(-1), multi_class="ovr")
    assert learn.validate()[1] == pytest.approx(expected)


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(gpt2(), config)


def prompt_tuned():
    return peft.get_peft_model(gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def checkpointed(make, reentrant):
    model = make()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def test_adapters_and_gradient_checkpointing():
    makers = [lora, prompt_tuned, partial(checkpointed, gpt2, True), partial(checkpointed, lora, False)]
    expected = [plain_fit(make(), CAUSAL.dls()) for make in makers]

    def fit():
        divided = (lambda: [ddp()]), (lambda: [ddp(), MicroBatchCallback(3)])
        return [[fitted(CAUSAL.learner(*cbs(), model=make())) for make in makers] for cbs in divided]

    assert_close(on_ranks(fit, 2), [[expected] * 2] * 2, 1e-5)


def test_the_divisor_follows_what_the_model_does_and_not_its_class():
    class Unshifted(hf.GPT2LMHeadModel):
        def forward(self, labels, **inputs):
            logits = super().forward(**inputs).logits
            return functional.cross_entropy(logits.transpose(1, 2), labels), logits

    expected = plain_fit(gpt2(Unshifted), CAUSAL.dls(), lambda output, batch: output[0])
    assert_close(fitted(CAUSAL.learner(MicroBatchCallback(3), model=gpt2(Unshifted))), expected, 1e-5)


class Weighted(hf.BertForTokenClassification):
    CLASSES = torch.tensor([1.0, 2, 5])

    def forward(self, labels, **inputs):
        logits = super().forward(**inputs).logits
        return {"loss": functional.cross_entropy(logits.transpose(1, 2), labels, self.CLASSES), "logits": logits}


def test_an_unknown_divisor_stops_once_batches_are_divided_and_can_be_declared():
    make = partial(bert, Weighted, num_labels=3)
    expected = plain_fit(make(), TOKENS.dls(), lambda output, batch: output["loss"])
    assert_close(fitted(TOKENS.learner(model=make())), expected, 1e-5)
    with pytest.raises(ValueError, match=r"cannot tell what it divides by.*LossWeightCallback"):
        fitted(TOKENS.learner(MicroBatchCallback(3), model=make()))
    declared = LossWeightCallback(lambda learn: Weighted.CLASSES[learn.y[learn.y != -100]].sum())
    assert_close(fitted(TOKENS.learner(MicroBatchCallback(3), declared, model=make())), expected, 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum"}, {"weight": Weighted.CLASSES}], ids=["mean", "sum", "class weights"]
)
def test_micro_batches_of_one_row_where_all_these_losses_have_one_value(options):
    class Classifier(hf.BertForSequenceClassification):
        def forward(self, labels, **inputs):
            logits = super().forward(**inputs).logits
            return functional.cross_entropy(logits, labels, **options), logits

    with pytest.raises(ValueError, match="LossWeightCallback"):
        fitted(SEQUENCES.learner(MicroBatchCallback(1), model=bert(Classifier, num_labels=3)))
    assert_close(fitted(SEQUENCES.learner(MicroBatchCallback(1))), by_plain_torch()["sequence classification"], 1e-5)


def test_logits_that_fit_several_formulas_are_not_trusted():
    model = gpt2()
    nn.init.zeros_(model.lm_head.weight)
    with pytest.raises(ValueError, match="LossWeightCallback"):
        fitted(CAUSAL.learner(MicroBatchCallback(3), model=model))


def test_whole_batches_without_a_label():
    """In training they change nothing. In validation they are left out."""
    rows = list(TOKENS.rows(2 * BS))
    good, empty = rows[:4], rows[BS : BS + 4]

    def fit(items, *cbs):
        collate = TOKENS.collator(tokenizer())
        dls = dls_from_dsets(items, items, bs=4, val_bs=4, shuffle=False, collate_fn=collate)
        return fitted(TOKENS.learner(*cbs, dls=dls))

    assert_close([fit(good + empty), fit(good + empty, MicroBatchCallback(3))], [fit(good)] * 2, 1e-5)


def test_accumulation_with_a_term_that_a_callback_adds():
    def penalise(cb):
        cb.learn.loss_grad = cb.loss_grad + 0.1 * cb.pred[:, 0].square().mean()

    def fit(*cbs):
        return fitted(CAUSAL.learner(GradientAccumulation(2 * BS), Callback(after_loss=penalise), *cbs))

    with pytest.raises(ValueError, match='added="items"'):
        fit(MicroBatchCallback(3))
    declared = LossWeightCallback(lambda learn: (learn.y[:, 1:] != -100).sum(), added="items")
    assert_close(fit(MicroBatchCallback(3), declared), fit(), 1e-5)


def test_adversarial_training_of_the_embeddings():
    def attack(cb):
        weight = cb.model.get_input_embeddings().weight
        push = 0.5 * weight.grad / weight.grad.norm()
        weight.data += push
        cb.model(**cb.x, labels=cb.y).loss.backward()
        weight.data -= push

    def fit(*cbs):
        return fitted(CAUSAL.learner(Callback(after_backward=attack), *cbs))

    divided = on_ranks(lambda: [fit(DDPCallback(split_batches=True), *cbs) for cbs in ([], [MicroBatchCallback(2)])], 2)
    assert_close(divided, [[fit()] * 2] * 2, 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_formula_is_found_where_log_softmax_runs_in_half_precision(dtype, shift):
    """That is what `cross_entropy` does under autocast on CUDA."""
    torch.manual_seed(0)
    logits, labels, loss = torch.randn(4, 6, 30).to(dtype), torch.randint(30, (4, 6)), ModelLoss()
    scores = logits[:, : 6 - shift].flatten(0, 1).log_softmax(1).float()
    loss.observe(functional.nll_loss(scores, labels[:, shift:].flatten()), logits, (labels,))
    assert not loss.unknown and loss.count((labels,), 4) == 4 * (6 - shift)


def test_stock_torch_loaders_and_a_callback_that_is_given_to_fit():
    task = TASKS["question answering"]
    dls = task.dls()
    stock = DataLoaders(*(DataLoader(dl.dataset, BS, collate_fn=task.collator(tokenizer())) for dl in dls.loaders))
    learn = task.learner(dls=stock, loss_func=noop, cbs=[])
    learn.fit(1, cbs=TransformersCallback())
    assert_close((weights(learn), learn.final_record[1]), by_plain_torch()["question answering"], 1e-5)
    assert learn.loss_func is noop
    with pytest.raises(AssertionError, match="Could not infer loss"):  # as ever, without the callback
        Learner(stock, learn.model)


def test_a_loss_func_is_used_in_place_of_the_models():
    def smoothed(logits, labels):
        return functional.cross_entropy(logits, labels, label_smoothing=0.2)

    expected = plain_fit(SEQUENCES.model(), SEQUENCES.dls(), lambda out, batch: smoothed(out.logits, batch["labels"]))
    assert_close(fitted(SEQUENCES.learner(MicroBatchCallback(3), loss_func=smoothed)), expected, 1e-5)

    def shifted(logits, labels):
        return functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])

    assert_close(fitted(CAUSAL.learner(loss_func=shifted)), by_plain_torch()["causal"], 1e-5)


def test_mixed_precision():
    kinds = set()

    def fit(task, *cbs):
        learn = task.learner(CpuPrecision(), *cbs)
        learn.model.get_output_embeddings().register_forward_hook(lambda module, args, out: kinds.add(out.dtype))
        return fitted(learn)

    for name in ("causal", "masked"):
        assert_close(fit(TASKS[name], MicroBatchCallback(3)), by_plain_torch()[name], 0.03)
    assert kinds == {torch.bfloat16}


def test_a_model_in_half_precision():
    learn = TOKENS.learner(MicroBatchCallback(3), model=TOKENS.model().bfloat16())
    trained, loss = fitted(learn)
    assert_close((trained.float(), loss), by_plain_torch()["token classification"], 0.05)


def test_texts_that_are_packed_into_one_row():
    def llama():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        torch.manual_seed(0)
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=30, use_cache=False, **sizes))  # a cache joins the texts

    def dls():
        return MASKED.dls(collate_fn=hf.DataCollatorWithFlattening())

    trained = on_ranks(lambda: fitted(MASKED.learner(ddp(), dls=dls(), model=llama()))[0], 2)
    assert_close(trained, [plain_fit(llama(), dls())[0]] * 2, 1e-5)


# Random collators


def masks(dls, epochs=2):
    seen = []
    record = Callback(before_batch=lambda cb: seen.append((cb.x["input_ids"], cb.y)) if cb.training else None)
    fitted(MASKED.learner(record, ddp(), dls=dls), epochs)
    return seen


@pytest.mark.parametrize("seed", [None, 7], ids=["global generator", "its own generator"])
def test_masks_depend_on_the_plan_alone(seed):
    def dls(**options):
        collate = hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.4, seed=seed)
        return MASKED.dls(collate_fn=collate, drop_last=True, **options)

    expected = masks(dls())
    assert not torch.equal(expected[0][1], expected[3][1])  # the same rows, an epoch later
    assert not torch.equal(expected[0][1], masks(dls(seed=1), epochs=1)[0][1])
    assert_close(masks(dls(num_workers=2)), expected, 0)
    steps = zip(*on_ranks(lambda: masks(dls(num_workers=1)), 2), strict=True)
    assert_close([list(map(torch.cat, zip(*slices, strict=True))) for slices in steps], expected, 0)


def test_masks_of_a_stream_on_ranks():
    def fit():
        stream, collate = MASKED.rows(2 * BS).to_iterable_dataset(), MASKED.collator(tokenizer())
        dls = dls_from_dsets(stream, n=2 * BS, bs=BS, collate_fn=collate, seed=0, num_workers=0)
        return fitted(MASKED.learner(ddp(), dls=dls))[0]

    assert_close(on_ranks(fit, 2), [fit()] * 2, 1e-5)


def test_masks_on_ranks_with_skipped_items_and_a_collator_that_changes_its_items():
    class Damaged:
        def __len__(self):
            return 2 * BS

        def __getitem__(self, i):
            return 1 / 0 if i in (1, 14) else MASKED.rows(2 * BS)[i]

    def collate(items):
        ids = torch.tensor([item.pop("input_ids")[:2] for item in items])
        return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < 0.5, 1), "labels": ids}

    def fit():
        dls = dls_from_dsets(Damaged(), bs=BS, collate_fn=collate, max_bad_items=2, seed=0, num_workers=0)
        warnings.filterwarnings("ignore", "Skipping")
        return fitted(MASKED.learner(ddp(), dls=dls))[0]

    assert_close(on_ranks(fit, 2), [fit()] * 2, 1e-5)


# Metrics and predictions


def logits_of_each_row(model, rows):
    with torch.no_grad():
        return [model.eval()(torch.tensor([ids])).logits[0] for ids in rows["input_ids"]]


def test_fastais_metrics_count_only_labels_and_the_users_see_everything():
    def width(logits, labels):
        return torch.tensor(float(logits.shape[1] == labels.shape[1] > 1))

    def validate(task, *cbs):
        return list(task.learner(*cbs, metrics=[accuracy, F1Score(average="macro"), width, Perplexity()]).validate())

    expected = []
    for task, shift in ((TOKENS, 0), (CAUSAL, 1)):
        rows = task.dls().valid_ds
        guesses = torch.cat([x[: len(x) - shift].argmax(-1) for x in logits_of_each_row(task.model(), rows)])
        labels = torch.tensor([label for row in rows["labels"] for label in row[shift:]])
        guesses, labels = guesses[labels != -100], labels[labels != -100]
        loss, f1 = validate(task)[0], f1_score(labels, guesses, average="macro")
        expected.append([loss, float((guesses == labels).float().mean()), f1, 1, math.exp(loss)])

    def validate_both():
        return [validate(task, ddp(), MicroBatchCallback(3)) for task in (TOKENS, CAUSAL)]

    assert_close([validate_both(), *on_ranks(validate_both, 2)], [expected] * 3, 1e-4)


def test_metrics_of_a_regression_and_of_the_training_set():
    loss, error = TASKS["regression"].learner(metrics=mse).validate()
    assert error == pytest.approx(loss)

    def fit():
        learn = TOKENS.learner(ddp(), metrics=[accuracy, F1Score(average="macro")])
        learn.recorder.train_metrics = True
        fitted(learn)
        return list(learn.final_record)

    assert_close(on_ranks(fit, 3), [fit()] * 3, 1e-5)


def test_get_preds_pads_batches_of_different_lengths():
    def predict():
        return CAUSAL.learner(ddp()).get_preds(with_input=True, with_decoded=True, with_loss=True)

    rows = CAUSAL.dls().valid_ds
    assert len({batch["input_ids"].shape[1] for batch in CAUSAL.dls().valid}) > 1
    for inputs, logits, labels, decoded, losses in (predict(), *on_ranks(predict, 2)):
        assert logits.shape[:2] == labels.shape == inputs.shape == (len(rows), max(map(len, rows["input_ids"])))
        assert torch.equal(decoded, logits.argmax(-1))
        for i, (row, expected) in enumerate(zip(rows, logits_of_each_row(gpt2(), rows), strict=True)):
            n, padding = len(expected), labels.shape[1] - len(expected)
            assert_close(logits[i, :n], expected, 1e-5)
            assert inputs[i].tolist() == row["input_ids"] + [0] * padding
            assert labels[i].tolist() == row["labels"] + [-100] * padding
            assert_close(losses[i], functional.cross_entropy(expected[:-1], labels[i, 1:n]).nan_to_num(), 1e-5)


def test_predictions_for_items_without_labels():
    learn = SEQUENCES.learner(metrics=accuracy)
    rows = learn.dls.valid_ds.remove_columns("label")
    expected = torch.stack(logits_of_each_row(learn.model, rows))
    logits, labels = learn.get_preds(dl=learn.dls.test_dl(rows))
    assert labels is None
    assert_close(logits, expected, 1e-5)
    assert_close(learn.predict(rows[3]), (expected[3].argmax(), expected[3].argmax(), expected[3]), 1e-5)


# Showing and interpreting

NAMES = {0: "<b>no</b>", 1: "maybe", 2: "yes"}


def named(task, *cbs):
    learn = task.learner(*cbs)
    learn.model.config.id2label = NAMES
    return learn


def words(ids):
    return " ".join(f"w{i - 3}" for i in ids)


def test_predict_takes_a_text_and_names_the_class_also_in_an_export():
    learn = named(SEQUENCES)
    (logits,) = logits_of_each_row(learn.model, {"input_ids": [[7]]})
    learn.export()
    assert b"fastbatch" not in Path("export.pkl").read_bytes()
    for each in (learn, load_learner("export.pkl")):
        text, name, *rest = each.predict("w4", with_input=True)
        assert (text, name) == ("w4", NAMES[int(logits.argmax())])
        assert_close(rest, [logits.argmax(), logits], 1e-5)
    tags, _, logits = named(TOKENS).predict(("w4", "w5"))
    assert tags == [NAMES[i] for i in logits.argmax(1).tolist()] and len(tags) == 2
    several = named(TASKS["several labels"])
    several.validate()
    names, _, logits = several.predict("w4")
    assert names == [NAMES[i] for i in NAMES if logits[i] > 0]


def test_a_classifier_is_shown_and_interpreted(capsys):
    learn = named(SEQUENCES)
    rows = learn.dls.valid_ds
    logits = torch.stack(logits_of_each_row(learn.model, rows))
    table = [
        f"{words(row['input_ids'])} {NAMES[row['label']]} {NAMES[i]}"
        for row, i in zip(rows, logits.argmax(1).tolist(), strict=True)
    ]

    def printed(show, *args, **kwargs):
        capsys.readouterr()
        show(*args, **kwargs)
        return " ".join(capsys.readouterr().out.split())

    assert table[1] in printed(learn.show_results, shuffle=False)
    assert table[1].rpartition(" ")[0] in printed(learn.dls.valid.show_batch)
    interp = ClassificationInterpretation.from_learner(learn)
    assert table[10] in printed(interp.show_results, [10, 2])
    losses = functional.cross_entropy(logits, torch.tensor(list(rows["label"])), reduction="none")
    assert table[losses.argmax()] in printed(interp.plot_top_losses, 2)
    assert "maybe" in printed(interp.print_classification_report)

    def confusion():
        return ClassificationInterpretation.from_learner(named(SEQUENCES, ddp())).confusion_matrix().tolist()

    expected = confusion_matrix(list(rows["label"]), logits.argmax(1)).tolist()
    assert [confusion(), *on_ranks(confusion, 2)] == [expected] * 3


def test_names_stay_text_in_a_notebook(monkeypatch):
    shown = []
    monkeypatch.setattr("fastbatch.data.showing.IN_NOTEBOOK", True)
    monkeypatch.setattr("IPython.display.display", shown.append)
    named(SEQUENCES).show_results(shuffle=False)
    assert "&lt;b&gt;no" in shown[0].data and "<b>" not in shown[0].data


@pytest.mark.parametrize("name", TASKS)
def test_each_task_is_shown_or_the_error_says_why_not(name, capsys):
    learn = TASKS[name].learner()
    assert f"Input shape: {BS} x {learn.dls.one_batch()['input_ids'].shape[1]})" in learn.summary()
    assert list(learn.dls.show_batch(show=False, max_n=2).columns) == ["text", "target"]
    if name in ("causal", "padded on the left", "masked", "encoder-decoder"):
        with pytest.raises(ValueError, match="language model has no results to show"):
            learn.show_results()
    else:
        learn.show_results()
        Interpretation.from_learner(learn).plot_top_losses(2)
        assert capsys.readouterr().out.count("predicted") == 2
    if "classification" in name:
        counted = (learn.get_preds()[1] != -100).sum()
        assert ClassificationInterpretation.from_learner(learn).confusion_matrix().sum() == counted
    else:
        with pytest.raises(AttributeError, match="ClassificationInterpretation has nothing to show"):
            ClassificationInterpretation.from_learner(learn)


def test_without_a_tokenizer_the_errors_ask_for_one():
    learn = SEQUENCES.learner(dls=SEQUENCES.dls(collate_fn=lambda rows: SEQUENCES.collator(tokenizer())(rows)))
    for call in (learn.dls.show_batch, learn.show_results, partial(learn.predict, "w4")):
        with pytest.raises((TypeError, ValueError), match=r"collate_fn.*`tokenizer`"):
            call()


def test_the_callback_may_be_given_as_a_class():
    # In a new process, where no instance has been made.
    script = "from tests.helpers.hugging_face import *; task = TASKS['regression']\n"
    run_python("-c", script + "Learner(task.dls(), task.model(), cbs=[TransformersCallback]).validate()")


# The rest of fastai and fastbatch


def test_lr_find_diagnose_and_bs_find_leave_the_fit_as_it_was():
    learn = CAUSAL.learner()
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    assert len(learn.recorder.losses) > 5
    assert learn.diagnose(time_limit=2) is not None
    learn.bs_find(max_bs=16, time_limit=1, show_plot=False)
    assert_close(fitted(learn), by_plain_torch()["causal"], 1e-5)


def test_the_shape_log_names_the_inputs():
    fitted(SEQUENCES.learner(log := ShapeLogCallback()))
    width = max(map(len, SEQUENCES.rows(BS)["input_ids"]))
    assert log.to_df().shapes[0] == f"{{input_ids: [8, {width}], attention_mask: [8, {width}]}} -> [8]"


@pytest.mark.parametrize("name", ["causal", "masked"])
def test_a_resumed_fit_is_bit_identical(name):
    def fit(*cbs):
        task = TASKS[name]
        cbs = [MicroBatchCallback(3), *cbs]
        return fitted(task.learner(*cbs, dls=task.dls(shuffle=True), opt_func=Adam, lr=0.01, metrics=accuracy), 2)

    def crash_once(cb):
        with Path("steps").open("a") as steps:
            print(cb.train_iter, file=steps)
        if len(Path("steps").read_text().split()) == 10:
            raise OSError("The disk has gone.")

    with pytest.raises(OSError):
        fit(ResumeCallback("run", every=1), Callback(before_batch=crash_once))
    assert_close(fit(ResumeCallback("run", every=1), Callback(before_batch=crash_once)), fit(), 0)
    assert Path("steps").read_text().split()[9:11] == ["6", "6"]


def test_save_pretrained_gives_the_trained_model():
    def train():
        fitted(learn := SEQUENCES.learner(ddp()))
        learn.model.save_pretrained("trained")

    on_ranks(train, 2)
    model = hf.AutoModelForSequenceClassification.from_pretrained("trained")
    flat = torch.cat([p.detach().flatten() for p in model.parameters()])
    assert_close(flat, by_plain_torch()["sequence classification"][0], 1e-5)


def test_an_export_predicts_without_fastbatch(monkeypatch):
    learn = TOKENS.learner(MicroBatchCallback(3), metrics=[accuracy, F1Score(average="macro")])
    fitted(learn)
    rows, expected = list(learn.dls.valid_ds), (learn.get_preds(), list(learn.validate()))
    learn.export()
    assert b"fastbatch" not in Path("export.pkl").read_bytes()
    assert_close((learn.get_preds(), list(learn.validate())), expected, 0)

    def results(learn):
        dl = learn.dls.test_dl(rows)
        return learn.get_preds(dl=dl), list(learn.validate(dl=dl))

    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "fastbatch"]:
            patch.setitem(sys.modules, name, None)
        loaded = load_learner("export.pkl")
        assert_close(results(loaded), expected, 1e-5)
        assert_close(loaded.predict(rows[0])[2], expected[0][0][0, : len(rows[0]["labels"])], 1e-5)
    loaded.dls = learn.dls
    loaded.add_cbs([MicroBatchCallback(3), TransformersCallback()])  # which takes over from the exported callback
    assert_close(fitted(loaded), fitted(learn), 1e-6)


# Bad input


def with_rows(change, task=SEQUENCES, **options):
    rows = change(task.rows(BS))
    return dls_from_dsets(rows, rows, bs=4, **{"collate_fn": task.collator(tokenizer()), "num_workers": 0, **options})


def with_text(rows):
    return rows.add_column("text", ["some words"] * len(rows))


def fixed_length(rows):
    return rows.map(lambda row: {"input_ids": row["input_ids"][:2]}).rename_column("label", "labels")


BAD = {
    r"no `labels`.*\['input_ids', 'target'.*rename_column": lambda: SEQUENCES.learner(
        dls=with_rows(lambda rows: rows.rename_column("label", "target"))
    ),
    "BertModel returned no loss.*AutoModelFor": lambda: SEQUENCES.learner(model=bert(hf.BertModel)),
    r"fails on the text.*remove_columns\(\['text'\]\)": lambda: SEQUENCES.learner(dls=with_rows(with_text)),
    r"does not take.*remove_columns\(\['text'\]\)": lambda: SEQUENCES.learner(
        dls=with_rows(lambda rows: with_text(fixed_length(rows)).with_format("torch"), collate_fn=None)
    ),
    "are a list.*DataCollatorWithPadding": lambda: SEQUENCES.learner(dls=with_rows(fixed_length, collate_fn=None)),
    "needs batches that are mappings.*Tensor": lambda: SEQUENCES.learner(
        dls=dls_from_dsets([(torch.ones(2), 0)] * BS, bs=4)
    ),
    r"predict the next token.*logits\[:, :-1\]": lambda: CAUSAL.learner(loss_func=CrossEntropyLossFlat()),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause_and_the_way_out(message):
    learn = BAD[message]()
    model, before = learn.model, weights(learn)
    with pytest.raises((ValueError, TypeError), match=message):
        fitted(learn)
    assert learn.model is model and torch.equal(weights(learn), before)


def test_the_loss_is_not_guessed_for_other_data():
    learn = TOKENS.learner(model=bert(Weighted, num_labels=3))
    with pytest.raises(RuntimeError, match="with_loss=True"):
        learn.loss_func(*learn.get_preds())
    with pytest.raises(ValueError, match="loss of each item"):
        learn.get_preds(with_loss=True)
