"""The papers' own figures, which stand beside ours at paper settings. None is a result of ours."""

DATA = ("cifar10", "cifar100", "imagenet10", "stl10")
TABLES_3_AND_4 = {  # P1: accuracy in percent, then NLL, for each of DATA
    ("imagenet-init", "BYOL"): ((93.3, 73.6, 90.2, 93.0), (0.19, 0.89, 0.32, 0.21)),
    ("imagenet-init", "SnapBYOL"): ((93.8, 74.4, 91.9, 93.6), (0.18, 0.87, 0.25, 0.19)),
    ("imagenet-init", "BBYOL"): ((93.6, 76.8, 94.9, 93.6), (0.18, 0.77, 0.14, 0.19)),
    ("imagenet-init", "BYOL ENS"): ((94.1, 77.0, 91.6, 93.5), (0.16, 0.76, 0.26, 0.19)),
    ("imagenet-init", "SnapBYOL ENS"): ((94.2, 77.5, 92.6, 93.9), (0.16, 0.75, 0.22, 0.18)),
    ("imagenet-init", "BBYOL ENS"): ((94.3, 79.5, 95.9, 94.4), (0.16, 0.67, 0.11, 0.17)),
    ("simclr", "SimCLR"): ((88.9, 67.5, 84.8, 86.7), (0.31, 1.09, 0.50, 0.39)),
    ("simclr", "SnapSimCLR"): ((89.6, 69.4, 85.7, 86.7), (0.28, 1.04, 0.46, 0.38)),
    ("simclr", "BSimCLR"): ((93.7, 75.5, 93.5, 92.8), (0.19, 0.81, 0.20, 0.21)),
    ("simclr", "SimCLR ENS"): ((89.3, 69.1, 85.5, 86.5), (0.29, 1.03, 0.47, 0.39)),
    ("simclr", "SnapSimCLR ENS"): ((89.9, 70.8, 86.3, 86.3), (0.27, 0.98, 0.44, 0.38)),
    ("simclr", "BSimCLR ENS"): ((94.0, 78.4, 94.3, 93.3), (0.17, 0.71, 0.17, 0.20)),
}
P1_TABLE_1 = {  # AUROC in percent, for SVHN and for CIFAR-10
    ("BYOL", 1): (84.1, 84.3),
    ("SnapBYOL", 1): (91.6, 90.8),
    ("BBYOL", 1): (95.3, 94.8),
    ("BYOL ENS", 4): (93.6, 93.6),
    ("SnapBYOL ENS", 4): (96.8, 96.5),
    ("BBYOL ENS", 4): (98.4, 98.2),
    ("BBYOL ENS", 12): (99.0, 99.0),
}
P2_METRICS = (
    *("linear_accuracy", "fd_train_test", "fd_train_val", "fd_val_test"),
    *("ratio_train_val", "ratio_val_test"),
)
P2_TABLES_1_TO_3 = {
    ("ParaSiam", 2): (0.8799, 0.00529, 0.00497, 0.00035, 0.939, 0.066),
    ("CrossSiam", 2): (0.9122, 0.00110, 0.00032, 0.00071, 0.289, 0.642),
    ("ParaSiam", 5): (0.9141, 0.00196, 0.00186, 0.00064, 0.948, 0.323),
    ("CrossSiam", 5): (0.9160, 0.00078, 0.00044, 0.00079, 0.564, 1.008),
}


def published(row: dict) -> float | None:
    """The published counterpart of a row of results, in the row's units, if there is one."""
    experiment, method, data, metric = (row[k] for k in ("experiment", "method", "data", "metric"))
    if (experiment, method) in TABLES_3_AND_4 and data in DATA and row.get("members") in (1, 4):
        accuracy, nll = (values[DATA.index(data)] for values in TABLES_3_AND_4[experiment, method])
        return {"accuracy": accuracy / 100, "nll": nll}.get(metric)
    if (experiment, data, metric) == ("ood", "cifar100", "auroc"):
        aurocs = [percent / 100 for percent in P1_TABLE_1.get((method, row["members"]), ())]
        return dict(zip(("svhn", "cifar10"), aurocs, strict=False)).get(row["ood"])
    if experiment in ("crosssiam", "p2") and data == "cifar10":
        values = P2_TABLES_1_TO_3.get((method, row["folds"]), ())
        return dict(zip(P2_METRICS, values, strict=False)).get(metric)
    return None
