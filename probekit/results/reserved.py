"""The columns of a result's tables that probekit fills itself."""

CELL_COLUMNS = ("cell", "arm", "seed", "stage", "step", "epoch")
ROW_COLUMNS = ("example", "group", "metric", "value", "low", "high")
METRIC_COLUMNS = (*CELL_COLUMNS, *ROW_COLUMNS)
OUTPUT_COLUMNS = ("input", "output", "input_ids", "output_ids", "tokens", "eos", "steps")
