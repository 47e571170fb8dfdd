"""Writes the S&P 500's daily range as tables, for the forecasts of docs/results.md.

`range` is the logarithm of the day's log range, standardised by the training years, 1999 to 2011.
sp500.csv goes on to 2018. sp500-tuning.csv stops at 2014, so tuning cannot read the test years.

python examples/forecasting.py     (needs the arch package, which ships the series)
"""

from pathlib import Path

import numpy as np
import tyro
from arch.data import sp500


def main(out: Path = Path()) -> None:
    prices = sp500.load()
    series = np.log(np.log(prices["High"] / prices["Low"])).rename("range")
    series = (series - series[:"2011"].mean()) / series[:"2011"].std()
    series.to_csv(out / "sp500.csv")
    series[:"2014"].to_csv(out / "sp500-tuning.csv")


if __name__ == "__main__":
    tyro.cli(main)
