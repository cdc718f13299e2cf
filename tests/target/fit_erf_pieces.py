"""Prints the table of `target/cpu/erf.py`.

Each piece is a least-squares fit on Chebyshev nodes, weighted by the result's spacing. Coefficients
are rounded to float32 one by one, lowest power first, so that the later ones make up for that.
"""

import math

import numpy as np

from fusewright.target.cpu.erf import PIECES, STEP

DEGREE = 6


def fit(piece):
    t = np.cos(np.linspace(0, np.pi, 2001)) * STEP / 2
    t = t if piece else t / 2 + STEP / 4 + 1e-9
    erf = np.vectorize(math.erf)(piece * STEP + t)
    weight = 2 ** -np.floor(np.log2(erf)) if piece else 1 / erf
    rest, found = (erf, []) if piece else (erf - t, [0.0])
    for power in range(len(found), DEGREE + 1):
        powers = np.stack([weight * t**k for k in range(power, DEGREE + 1)], 1)
        found.append(float(np.float32(np.linalg.lstsq(powers, weight * rest)[0][0])))
        rest = rest - found[-1] * t**power
    return found


if __name__ == "__main__":
    for number in range(PIECES):
        print(f"    ({', '.join(str(np.float32(each)) for each in fit(number))}),")
