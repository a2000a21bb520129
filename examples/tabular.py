"""Classify the rows of scikit-learn's breast-cancer table.

python examples/tabular.py
torchrun --nproc-per-node 2 examples/tabular.py
"""

from fastai.tabular.all import CategoryBlock, Normalize, TabularDataLoaders, accuracy, set_seed, tabular_learner
from sklearn.datasets import load_breast_cancer

from fastbatch import DDPCallback, ShapeLogCallback, rebatch


def main() -> None:
    set_seed(42)
    table = load_breast_cancer(as_frame=True)
    stock = TabularDataLoaders.from_df(
        table.frame,
        procs=[Normalize],
        cont_names=list(table.feature_names),  # a list, so that all ranks have the columns in one order
        y_names="target",
        y_block=CategoryBlock(),
        valid_idx=range(0, len(table.frame), 5),
    )
    cbs = [ShapeLogCallback(), DDPCallback(split_batches=True)]
    learn = tabular_learner(rebatch(stock, bs=32), metrics=accuracy, cbs=cbs)
    learn.fit_one_cycle(3, 1e-2)
    learn.export("tabular.pkl")


if __name__ == "__main__":
    main()
