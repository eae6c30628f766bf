"""The read kernel's results in the layout of the published table."""

from collections.abc import Iterable

import probekit as pk

_COLUMNS = {
    "parameters": "parameters",
    "accuracy": "all",
    "inner_accuracy": "inner",
    "leaf_accuracy": "leaf",
    "route_accuracy": "route",
    "soft_accuracy": "all, soft read",
    "soft_inner_accuracy": "inner, soft read",
    "soft_leaf_accuracy": "leaf, soft read",
}


class ReadTable(pk.Analysis):
    """The probe `node_accuracy` as one row for each arm and setting, averaged over seeds."""

    def analyse(self, result: pk.Result) -> Iterable[pk.Finding]:
        result.rows("accuracy")  # its error names what is missing
        cells = result.cells.set_index("cell")
        keys = ["arm", *result.axes]
        table = cells[keys].copy()
        for metric, heading in _COLUMNS.items():
            if metric in set(result.metrics["metric"]):
                table[heading] = result.rows(metric).groupby("cell")["value"].mean()
        table = table.dropna(subset="all").groupby(keys, sort=False, dropna=False).mean()
        table["parameters"] = table["parameters"].map("{:,.0f}".format)
        caption = (
            "The share of a window's non-empty nodes that are answered rightly, averaged over "
            "windows. The kernel's read is the hard one unless the heading says otherwise."
        )
        yield pk.Table("Held-out accuracy of the reads", table.reset_index(), caption)
