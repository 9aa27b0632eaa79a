"""Draws docs/performance.svg from what `compare.py --save docs/performance.json` has measured. Needs matplotlib."""

import json
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "Tokenloom": "#0b63ce",
    "llama.cpp": "#d9a05b",
    "openvino": "#9a8fc2",
    "ctranslate2": "#84b596",
    "transformers": "#b5b5b5",
}


def engine_of(column: str) -> str:
    """Returns the engine that a column is a mode of. OpenVINO's default may have less precision, so it is not drawn."""
    return column if column == "openvino-default" else column.partition("-")[0]


def fastest_s(times: dict[str, float], engine: str) -> float | None:
    """Returns an engine's time in its fastest mode, such as llama.cpp's with flash attention."""
    return min((seconds for name, seconds in times.items() if engine_of(name) == engine), default=None)


def main() -> None:
    runs = json.loads((DOCS / "performance.json").read_bytes())
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9})
    figure, grid = pyplot.subplots(-(-len(runs) // 2), 2, figsize=(9, 5), layout="constrained", sharey=True)
    for axes, (title, table) in zip(grid.flat, runs.items(), strict=False):
        for place, times in enumerate(table.values()):
            for i, (engine, colour) in enumerate(COLOURS.items()):
                speed = times["Tokenloom"] / seconds if (seconds := fastest_s(times, engine)) else 0
                axes.bar(place + 0.17 * (i - 2), speed, 0.16, color=colour, label=None if place else engine)
        axes.set(title=title, xticks=range(len(table)), xticklabels=table)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Speed, as a share of Tokenloom's")
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
